; The way from Python into any kernel. It reads NumPy's array objects directly, since asking an array for its address
; from Python takes longer than the whole call may. What to expect comes from a table, so it is compiled only once.
; It is a built-in function of Python's, since a call through ctypes would take as long as all the rest.
;
; The placeholders are filled in by native.py.

; The leading fields of PyArrayObject and PyArray_Descr, which are part of NumPy's binary interface.
%head = type { [${object_bytes_before_type} x i8], ptr }
;                     data rank shape strides base dtype flags
%array = type { %head, ptr, i32, ptr, ptr, ptr, ptr, i32 }
;                     scalar type, kind, code, byte order
%dtype = type { %head, ptr, i8, i8, i8 }

;              scalar type, rank, bytes, is written, position, then an extent and a stride in bytes for each dimension
%param = type { ptr, i64, i64, i64, i64, [0 x [2 x i64]] }
; `args` has a place for each parameter of the program. Those of bound parameters are filled already.
;             prepare, run, args, packed, workspace, number of parameters to pass, those parameters
%plan = type { ptr, ptr, ptr, ptr, ptr, i64, [0 x ptr] }

;               name, function, flags, docstring: a PyMethodDef
%method = type { ptr, ptr, i32, ptr }

@call_name = internal constant [5 x i8] c"call\00"
@sketchtune_call = constant %method { ptr @call_name, ptr @call_from_python, i32 ${meth_fastcall}, ptr null }

; `call(arrays, repeats, prepare, vouches)`, whose `self` is a bytes object that holds a %plan. A caller that `vouches`
; for them may give addresses in place of arrays.
define internal ptr @call_from_python(ptr %self, ptr %arguments, i64 %count) nounwind {
  %plan = call ptr @PyBytes_AsString(ptr %self)
  %arrays = call ptr @item(ptr %arguments, i64 0)
  %number = call ptr @item(ptr %arguments, i64 1)
  %repeats = call i64 @PyLong_AsLongLong(ptr %number)
  %flag = call ptr @item(ptr %arguments, i64 2)
  %prepares = icmp eq ptr %flag, @python_true
  %last_flag = call ptr @item(ptr %arguments, i64 3)
  %vouches = icmp eq ptr %last_flag, @python_true
  %elapsed = call i64 @call(ptr %plan, ptr %arrays, i64 %repeats, i1 %prepares, i1 %vouches)
  %result = call ptr @PyLong_FromLongLong(i64 %elapsed)
  ret ptr %result
}

; Prepares a kernel for a tuple of arrays, runs it %repeats times over, and returns the nanoseconds of those runs.
; Returns -1, with nothing run, unless the arrays are exactly as the plan says and none that is written overlaps another.
; Returns -1 less the kernel's status if an index from data was out of range.
define internal i64 @call(ptr %plan, ptr %arrays, i64 %repeats, i1 %prepares, i1 %vouches) nounwind {
entry:
  %header = load %plan, ptr %plan
  %preparation = extractvalue %plan %header, 0
  %kernel = extractvalue %plan %header, 1
  %args = extractvalue %plan %header, 2
  %packed = extractvalue %plan %header, 3
  %workspace = extractvalue %plan %header, 4
  %count = extractvalue %plan %header, 5
  %params = getelementptr %plan, ptr %plan, i64 0, i32 6
  %given = call i64 @PyTuple_Size(ptr %arrays)
  %complete = icmp eq i64 %given, %count
  br i1 %complete, label %next_array, label %refuse
next_array:
  %n = phi i64 [0, %entry], [%following, %others]
  %all_checked = icmp eq i64 %n, %count
  br i1 %all_checked, label %release, label %check
check:
  %following = add i64 %n, 1
  %array = call ptr @PyTuple_GetItem(ptr %arrays, i64 %n)
  %param = call ptr @item(ptr %params, i64 %n)
  %class_field = getelementptr %head, ptr %array, i64 0, i32 1
  %class = load ptr, ptr %class_field
  %is_number = icmp eq ptr %class, @python_int
  %is_address = and i1 %is_number, %vouches
  br i1 %is_address, label %address, label %examine
address:
  %given_data = call ptr @PyLong_AsVoidPtr(ptr %array)
  br label %keep
examine:
  %fits = call i1 @fits(ptr %array, ptr %param)
  br i1 %fits, label %open, label %refuse
open:
  %data_field = getelementptr %array, ptr %array, i64 0, i32 1
  %own_data = load ptr, ptr %data_field
  br label %keep
keep:
  %data = phi ptr [%given_data, %address], [%own_data, %open]
  %slot = call ptr @slot(ptr %args, ptr %param)
  store ptr %data, ptr %slot
  br label %others
others:
  %m = phi i64 [0, %keep], [%after, %compare]
  %all_apart = icmp eq i64 %m, %n
  br i1 %all_apart, label %next_array, label %compare
compare:
  %after = add i64 %m, 1
  %other_param = call ptr @item(ptr %params, i64 %m)
  %other_slot = call ptr @slot(ptr %args, ptr %other_param)
  %other_data = load ptr, ptr %other_slot
  %clash = call i1 @clash(ptr %data, ptr %param, ptr %other_data, ptr %other_param)
  br i1 %clash, label %refuse, label %others
release:
  %thread = call ptr @PyEval_SaveThread()
  br i1 %prepares, label %prepare, label %run
prepare:
  %prepared = call i32 %preparation(ptr %args, ptr %packed, ptr %workspace)
  br label %run
run:
  %first_status = phi i32 [0, %release], [%prepared, %prepare]
  %start = call i64 @sketchtune_now()
  br label %next_repeat
next_repeat:
  %done = phi i64 [0, %run], [%more, %repeat]
  %status = phi i32 [%first_status, %run], [%latest_status, %repeat]
  %enough = icmp sge i64 %done, %repeats
  %failed = icmp ne i32 %status, 0
  %stop = or i1 %enough, %failed
  br i1 %stop, label %finish, label %repeat
repeat:
  %latest_status = call i32 %kernel(ptr %args, ptr %packed, ptr %workspace)
  %more = add i64 %done, 1
  br label %next_repeat
finish:
  %end = call i64 @sketchtune_now()
  call void @PyEval_RestoreThread(ptr %thread)
  %elapsed = sub i64 %end, %start
  %wide_status = zext i32 %status to i64
  %failure = sub i64 -1, %wide_status
  %result = select i1 %failed, i64 %failure, i64 %elapsed
  ret i64 %result
refuse:
  ret i64 -1
}

define internal i1 @fits(ptr %object, ptr %param) nounwind {
entry:
  %class_field = getelementptr %head, ptr %object, i64 0, i32 1
  %class = load ptr, ptr %class_field
  %is_array = icmp eq ptr %class, @numpy_ndarray
  br i1 %is_array, label %kind, label %no
kind:
  %array = load %array, ptr %object
  %rank32 = extractvalue %array %array, 2
  %shape = extractvalue %array %array, 3
  %strides = extractvalue %array %array, 4
  %dtype_object = extractvalue %array %array, 6
  %flags = extractvalue %array %array, 7
  %dtype = load %dtype, ptr %dtype_object
  %scalar = extractvalue %dtype %dtype, 1
  %order = extractvalue %dtype %dtype, 4
  %wanted = load %param, ptr %param
  %wanted_scalar = extractvalue %param %wanted, 0
  %wanted_rank = extractvalue %param %wanted, 1
  %bytes = extractvalue %param %wanted, 2
  %written = extractvalue %param %wanted, 3
  %rank = sext i32 %rank32 to i64
  %same_rank = icmp eq i64 %rank, %wanted_rank
  %same_scalar = icmp eq ptr %scalar, %wanted_scalar
  %native = icmp ne i8 %order, ${swapped_order}
  %write_flag = and i32 %flags, ${writeable_flag}
  %writeable = icmp ne i32 %write_flag, 0
  %only_read = icmp eq i64 %written, 0
  %permitted = or i1 %writeable, %only_read
  %same_dtype = and i1 %same_scalar, %native
  %same_kind = and i1 %same_dtype, %same_rank
  %usable = and i1 %same_kind, %permitted
  %empty = icmp eq i64 %bytes, 0
  br i1 %usable, label %next_axis, label %no
next_axis:
  %axis = phi i64 [0, %kind], [%following, %layout]
  %all_checked = icmp eq i64 %axis, %rank
  br i1 %all_checked, label %yes, label %layout
layout:
  %following = add i64 %axis, 1
  %pair_field = getelementptr %param, ptr %param, i64 0, i32 5, i64 %axis
  %pair = load [2 x i64], ptr %pair_field
  %wanted_extent = extractvalue [2 x i64] %pair, 0
  %wanted_stride = extractvalue [2 x i64] %pair, 1
  %extent_field = getelementptr i64, ptr %shape, i64 %axis
  %stride_field = getelementptr i64, ptr %strides, i64 %axis
  %extent = load i64, ptr %extent_field
  %stride = load i64, ptr %stride_field
  %same_extent = icmp eq i64 %extent, %wanted_extent
  %same_stride = icmp eq i64 %stride, %wanted_stride
  %single = icmp eq i64 %extent, 1
  %never_stepped = or i1 %single, %empty
  %right_step = or i1 %same_stride, %never_stepped
  %same_axis = and i1 %same_extent, %right_step
  br i1 %same_axis, label %next_axis, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; Whether two arrays have a byte in common, and one of them is written.
define internal i1 @clash(ptr %a, ptr %a_param, ptr %b, ptr %b_param) nounwind {
  %first = load %param, ptr %a_param
  %second = load %param, ptr %b_param
  %a_bytes = extractvalue %param %first, 2
  %b_bytes = extractvalue %param %second, 2
  %a_written = extractvalue %param %first, 3
  %b_written = extractvalue %param %second, 3
  %a_start = ptrtoint ptr %a to i64
  %b_start = ptrtoint ptr %b to i64
  %a_end = add i64 %a_start, %a_bytes
  %b_end = add i64 %b_start, %b_bytes
  %start = call i64 @llvm.umax.i64(i64 %a_start, i64 %b_start)
  %end = call i64 @llvm.umin.i64(i64 %a_end, i64 %b_end)
  %overlap = icmp ult i64 %start, %end
  %either = or i64 %a_written, %b_written
  %written = icmp ne i64 %either, 0
  %clash = and i1 %overlap, %written
  ret i1 %clash
}

define internal ptr @slot(ptr %args, ptr %param) nounwind {
  %field = getelementptr %param, ptr %param, i64 0, i32 4
  %position = load i64, ptr %field
  %slot = getelementptr ptr, ptr %args, i64 %position
  ret ptr %slot
}

define internal ptr @item(ptr %pointers, i64 %n) nounwind {
  %slot = getelementptr ptr, ptr %pointers, i64 %n
  %item = load ptr, ptr %slot
  ret ptr %item
}

@numpy_ndarray = external global i8
@python_true = external global i8
@python_int = external global i8
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
