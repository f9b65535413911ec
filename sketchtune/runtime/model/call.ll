; The way from Python into any model: it checks the inputs, allocates the outputs, and runs loop.ll without the GIL.
;
; This follows entry.ll and allocate.ll, whose types and functions it uses. The placeholders are filled in by native.py.

; A port lies among the registers, as bytecode.py lays it out.
;              address bytes dtype rank, then the extents that the sizes make, then those that an input has
%port = type { ptr, i64, ptr, i64, [0 x i64] }
;               registers measure run, the numbers of inputs and of outputs, then their ports
%model = type { ptr, ptr, ptr, i64, i64, [0 x ptr] }

@run_model_name = internal constant [10 x i8] c"run_model\00"
@sketchtune_run_model = constant %method { ptr @run_model_name, ptr @run_model, i32 ${meth_o}, ptr null }

; `run_model(inputs)`, whose `self` is a bytes object that holds a %model, takes a tuple and returns a tuple of outputs.
; It returns None, with nothing run, unless each input is a dense NumPy array that fits; and an int if a kernel fails.
define internal ptr @run_model(ptr %self, ptr %inputs) nounwind {
entry:
  %description = call ptr @PyBytes_AsString(ptr %self)
  %model = load %model, ptr %description
  %registers = extractvalue %model %model, 0
  %measure = extractvalue %model %model, 1
  %run = extractvalue %model %model, 2
  %input_count = extractvalue %model %model, 3
  %output_count = extractvalue %model %model, 4
  %input_ports = getelementptr %model, ptr %description, i64 0, i32 5
  %output_ports = getelementptr ptr, ptr %input_ports, i64 %input_count
  %taken = call i1 @each_port(ptr @take_input, ptr %input_ports, i64 %input_count, ptr %inputs)
  br i1 %taken, label %compare, label %refuse
compare:
  call i64 @execute(ptr %measure, ptr %registers)
  %fit = call i1 @each_port(ptr @has_its_shape, ptr %input_ports, i64 %input_count, ptr %inputs)
  br i1 %fit, label %collect, label %refuse
collect:
  %outputs = call ptr @PyTuple_New(i64 %output_count)
  %no_tuple = icmp eq ptr %outputs, null
  br i1 %no_tuple, label %no_memory, label %allocate
allocate:
  %allocated = call i1 @each_port(ptr @make_output, ptr %output_ports, i64 %output_count, ptr %outputs)
  br i1 %allocated, label %release, label %no_memory
release:
  %thread = call ptr @PyEval_SaveThread()
  %failure = call i64 @execute(ptr %run, ptr %registers)
  call void @PyEval_RestoreThread(ptr %thread)
  %passed = icmp eq i64 %failure, 0
  br i1 %passed, label %done, label %failed
done:
  ret ptr %outputs
failed:
  call void @Py_DecRef(ptr %outputs)
  %number = call ptr @PyLong_FromLongLong(i64 %failure)
  ret ptr %number
no_memory:
  call void @Py_DecRef(ptr %outputs)
  ret ptr null
refuse:
  call void @Py_IncRef(ptr @python_none)
  ret ptr @python_none
}

; Calls action(port, arrays, n) for each port, and stops at the first for which that is false.
define internal i1 @each_port(ptr %action, ptr %ports, i64 %count, ptr %arrays) nounwind {
entry:
  br label %next
next:
  %n = phi i64 [0, %entry], [%following, %act]
  %all_done = icmp eq i64 %n, %count
  br i1 %all_done, label %done, label %act
act:
  %following = add i64 %n, 1
  %port = call ptr @item(ptr %ports, i64 %n)
  %succeeded = call i1 %action(ptr %port, ptr %arrays, i64 %n)
  br i1 %succeeded, label %next, label %done
done:
  ret i1 %all_done
}

; Notes an input's address and shape in its port, if it is a dense, aligned array of the port's dtype and rank.
define internal i1 @take_input(ptr %port, ptr %inputs, i64 %n) nounwind {
entry:
  %object = call ptr @PyTuple_GetItem(ptr %inputs, i64 %n)
  %class_field = getelementptr %head, ptr %object, i64 0, i32 1
  %class = load ptr, ptr %class_field
  %is_array = icmp eq ptr %class, @numpy_ndarray
  br i1 %is_array, label %kind, label %no
kind:
  %array = load %array, ptr %object
  %data = extractvalue %array %array, 1
  %rank32 = extractvalue %array %array, 2
  %shape = extractvalue %array %array, 3
  %dtype_object = extractvalue %array %array, 6
  %flags = extractvalue %array %array, 7
  %dtype = load %dtype, ptr %dtype_object
  %scalar = extractvalue %dtype %dtype, 1
  %order = extractvalue %dtype %dtype, 4
  %wanted = load %port, ptr %port
  %wanted_dtype_object = extractvalue %port %wanted, 2
  %wanted_rank = extractvalue %port %wanted, 3
  %wanted_dtype = load %dtype, ptr %wanted_dtype_object
  %wanted_scalar = extractvalue %dtype %wanted_dtype, 1
  %rank = sext i32 %rank32 to i64
  %same_rank = icmp eq i64 %rank, %wanted_rank
  %same_scalar = icmp eq ptr %scalar, %wanted_scalar
  %native = icmp ne i8 %order, ${swapped_order}
  %layout = and i32 %flags, ${dense_flags}
  %dense = icmp eq i32 %layout, ${dense_flags}
  %same_dtype = and i1 %same_scalar, %native
  %same_kind = and i1 %same_dtype, %same_rank
  %usable = and i1 %same_kind, %dense
  br i1 %usable, label %keep, label %no
keep:
  store ptr %data, ptr %port
  %given = getelementptr %port, ptr %port, i64 0, i32 4, i64 %rank
  %bytes = mul i64 %rank, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %given, ptr %shape, i64 %bytes, i1 false)
  ret i1 true
no:
  ret i1 false
}

define internal i1 @has_its_shape(ptr %port, ptr %inputs, i64 %n) nounwind {
  %fields = load %port, ptr %port
  %rank = extractvalue %port %fields, 3
  %shape = getelementptr %port, ptr %port, i64 0, i32 4
  %given = getelementptr i64, ptr %shape, i64 %rank
  %bytes = mul i64 %rank, 8
  %order = call i32 @memcmp(ptr %shape, ptr %given, i64 %bytes)
  %same = icmp eq i32 %order, 0
  ret i1 %same
}

define internal i1 @make_output(ptr %port, ptr %outputs, i64 %n) nounwind {
entry:
  %fields = load %port, ptr %port
  %bytes = extractvalue %port %fields, 1
  %dtype = extractvalue %port %fields, 2
  %rank = extractvalue %port %fields, 3
  %shape = getelementptr %port, ptr %port, i64 0, i32 4
  %array = call ptr @new_array(i64 %bytes, i64 0, ptr %dtype, i64 %rank, ptr %shape, ptr null)
  %made = icmp ne ptr %array, null
  br i1 %made, label %keep, label %done
keep:
  %data_field = getelementptr %array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %data_field
  store ptr %data, ptr %port
  call i32 @PyTuple_SetItem(ptr %outputs, i64 %n, ptr %array)
  br label %done
done:
  ret i1 %made
}

@python_none = external global i8
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i32 @memcmp(ptr, ptr, i64)
