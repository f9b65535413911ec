; The loop that runs a model, in Python and in an exported library alike. It interprets the instructions of bytecode.py.
;
; The placeholders are the opcodes. Below, d, a and b stand for the contents of an instruction's three registers.

; Returns 0, or if a kernel fails its status, with the number of its step in the upper 32 bits.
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
set:
  %result = phi i64 [%sum, %add], [%product, %mul], [0, %division], [%part, %divide], [%least, %min],
                    [%greatest, %max], [%now, %clock]
  store i64 %result, ptr %d_register
  br label %next
clear:
  ; Zeroes a bytes at the address d.
  %cleared = load ptr, ptr %d_register
  call void @llvm.memset.p0.i64(ptr %cleared, i8 0, i64 %a, i1 false)
  br label %next
copy:
  ; Copies b bytes from the address a to the address d.
  %to = load ptr, ptr %d_register
  %from = inttoptr i64 %a to ptr
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %b, i1 false)
  br label %next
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
