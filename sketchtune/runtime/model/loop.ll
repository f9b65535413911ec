; The loop that runs a model, in Python and in an exported library alike. It interprets the instructions of bytecode.py.
;
; The placeholders are the opcodes. Below, d, a and b stand for the contents of an instruction's three registers.

; Returns 0, or if a kernel fails its status, with the number of its step in the upper 32 bits. A requirement
; that is not met gives a negative number.
define internal i64 @execute(ptr %code, ptr %registers) nounwind {
entry:
  br label %fetch
next:
  %following = getelementptr { i32, i32, i32, i32 }, ptr %at, i64 1
  br label %fetch
fetch:
  %at = phi ptr [%code, %entry], [%following, %next]
  %instruction = load { i32, i32, i32, i32 }, ptr %at
  %opcode = extractvalue { i32, i32, i32, i32 } %instruction, 0
  %d_number = extractvalue { i32, i32, i32, i32 } %instruction, 1
  %a_number = extractvalue { i32, i32, i32, i32 } %instruction, 2
  %b_number = extractvalue { i32, i32, i32, i32 } %instruction, 3
  %d_register = getelementptr i64, ptr %registers, i32 %d_number
  %a_register = getelementptr i64, ptr %registers, i32 %a_number
  %b_register = getelementptr i64, ptr %registers, i32 %b_number
  %a = load i64, ptr %a_register
  %b = load i64, ptr %b_register
  switch i32 %opcode, label %stop [
    i32 ${add}, label %add
    i32 ${mul}, label %mul
    i32 ${floordiv}, label %division
    i32 ${floormod}, label %division
    i32 ${min}, label %min
    i32 ${max}, label %max
    i32 ${clock}, label %clock
    i32 ${load}, label %load
    i32 ${store}, label %store
    i32 ${require}, label %require
    i32 ${clear}, label %clear
    i32 ${copy}, label %copy
    i32 ${call}, label %call
  ]
add:
  %sum = add i64 %a, %b
  br label %set
mul:
  %product = mul i64 %a, %b
  br label %set
division:
  ; It rounds as Python does, and by zero gives zero.
  %by_zero = icmp eq i64 %b, 0
  br i1 %by_zero, label %set, label %divide
divide:
  %truncated = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %inexact = icmp ne i64 %rest, 0
  %signs = xor i64 %a, %b
  %negative = icmp slt i64 %signs, 0
  %too_high = and i1 %inexact, %negative
  %correction = sext i1 %too_high to i64
  %quotient = add i64 %truncated, %correction
  %whole = mul i64 %quotient, %b
  %remainder = sub i64 %a, %whole
  %is_quotient = icmp eq i32 %opcode, ${floordiv}
  %part = select i1 %is_quotient, i64 %quotient, i64 %remainder
  br label %set
min:
  %least = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  br label %set
max:
  %greatest = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  br label %set
clock:
  %now = call i64 @sketchtune_now()
  br label %set
load:
  ; Sets d to the word number b from the address a.
  %words = inttoptr i64 %a to ptr
  %word = getelementptr i64, ptr %words, i64 %b
  %loaded = load i64, ptr %word
  br label %set
set:
  %result = phi i64 [%sum, %add], [%product, %mul], [0, %division], [%part, %divide], [%least, %min],
                    [%greatest, %max], [%now, %clock], [%loaded, %load]
  store i64 %result, ptr %d_register
  br label %next
store:
  ; The reverse of a load.
  %stored = load i64, ptr %d_register
  %counters = inttoptr i64 %a to ptr
  %counter = getelementptr i64, ptr %counters, i64 %b
  store i64 %stored, ptr %counter
  br label %next
require:
  ; Returns b unless a is 0.
  %met = icmp eq i64 %a, 0
  br i1 %met, label %next, label %refused
refused:
  ret i64 %b
clear:
  ; Zeroes a bytes at the address d.
  %cleared = load ptr, ptr %d_register
  call void @llvm.memset.p0.i64(ptr %cleared, i8 0, i64 %a, i1 false)
  br label %next
copy:
  ; Copies pieces of b bytes from the address a to the address d. Their pitch at d, and their number, follow d.
  %destination = load { ptr, i64, i64 }, ptr %d_register
  %first_to = extractvalue { ptr, i64, i64 } %destination, 0
  %pitch = extractvalue { ptr, i64, i64 } %destination, 1
  %pieces = extractvalue { ptr, i64, i64 } %destination, 2
  %first_from = inttoptr i64 %a to ptr
  br label %copying
copying:
  %left = phi i64 [%pieces, %copy], [%fewer, %piece]
  %to = phi ptr [%first_to, %copy], [%next_to, %piece]
  %from = phi ptr [%first_from, %copy], [%next_from, %piece]
  %copied = icmp eq i64 %left, 0
  br i1 %copied, label %next, label %piece
piece:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %b, i1 false)
  %fewer = sub i64 %left, 1
  %next_to = getelementptr i8, ptr %to, i64 %pitch
  %next_from = getelementptr i8, ptr %from, i64 %b
  br label %copying
call:
  ; Calls the kernel a with the packed weights b. The step is d; the workspace and the kernel's `args` follow it.
  %kernel = inttoptr i64 %a to ptr
  %packed = inttoptr i64 %b to ptr
  %workspace_register = getelementptr i64, ptr %d_register, i64 1
  %workspace = load ptr, ptr %workspace_register
  %args = getelementptr i64, ptr %d_register, i64 2
  %status = call i32 %kernel(ptr %args, ptr %packed, ptr %workspace)
  %passed = icmp eq i32 %status, 0
  br i1 %passed, label %next, label %failed
failed:
  %step = load i64, ptr %d_register
  %high = shl i64 %step, 32
  %low = zext i32 %status to i64
  %failure = or i64 %high, %low
  ret i64 %failure
stop:
  ret i64 0
}
