; A new output that starts on a cache line, so that no vector store straddles two. NumPy aligns to 16 bytes only, and
; cutting an aligned array out of a larger one takes two microseconds from Python.
;
; This follows entry.ll, whose types it uses. The placeholders are filled in by native.py.

;               bytes, is zeroed, dtype, rank, then the extents, then the strides in bytes
%output = type { i64, i64, ptr, i64, [0 x i64] }

@allocate_name = internal constant [9 x i8] c"allocate\00"
@sketchtune_allocate = constant %method { ptr @allocate_name, ptr @allocate, i32 ${meth_noargs}, ptr null }

; Its `self` is a bytes object that holds an %output.
define internal ptr @allocate(ptr %self, ptr %nothing) nounwind {
  %description = call ptr @PyBytes_AsString(ptr %self)
  %output = load %output, ptr %description
  %bytes = extractvalue %output %output, 0
  %zeroed = extractvalue %output %output, 1
  %dtype = extractvalue %output %output, 2
  %rank = extractvalue %output %output, 3
  %shape = getelementptr %output, ptr %description, i64 0, i32 4
  %strides = getelementptr i64, ptr %shape, i64 %rank
  %array = call ptr @new_array(i64 %bytes, i64 %zeroed, ptr %dtype, i64 %rank, ptr %shape, ptr %strides)
  ret ptr %array
}

; Without %strides, the array is row-major and dense. NumPy takes over the references that it is given.
define internal ptr @new_array(i64 %bytes, i64 %zeroed, ptr %dtype, i64 %rank, ptr %shape, ptr %strides) nounwind {
entry:
  %size = alloca i64
  %with_room = add i64 %bytes, ${alignment}
  store i64 %with_room, ptr %size
  %as_found = icmp eq i64 %zeroed, 0
  %make = select i1 %as_found, ptr @PyArray_Empty, ptr @PyArray_Zeros
  call void @Py_IncRef(ptr @numpy_byte)
  %memory = call ptr %make(i32 1, ptr %size, ptr @numpy_byte, i32 0)
  %no_memory = icmp eq ptr %memory, null
  br i1 %no_memory, label %failed, label %cut
cut:
  %data_field = getelementptr %array, ptr %memory, i64 0, i32 1
  %data = load ptr, ptr %data_field
  %beyond = getelementptr i8, ptr %data, i64 ${alignment}
  %start = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -${alignment})
  %rank32 = trunc i64 %rank to i32
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @PyArray_NewFromDescr(
    ptr @numpy_ndarray, ptr %dtype, i32 %rank32, ptr %shape, ptr %strides, ptr %start, i32 ${writeable_flag}, ptr null)
  %no_array = icmp eq ptr %array, null
  br i1 %no_array, label %release, label %own
own:
  call i32 @PyArray_SetBaseObject(ptr %array, ptr %memory)
  ret ptr %array
release:
  call void @Py_DecRef(ptr %memory)
  br label %failed
failed:
  ret ptr null
}

@numpy_byte = external global i8
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyArray_Empty(i32, ptr, ptr, i32)
declare ptr @PyArray_Zeros(i32, ptr, ptr, i32)
declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @PyArray_SetBaseObject(ptr, ptr)
