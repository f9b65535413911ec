; Whether an x86 processor has the features that a kernel needs, and the system saves the registers that it uses.
;
; The placeholders are masks, which cpu.py fills in.

%registers = type { i32, i32, i32, i32 }

define internal i1 @has_instructions() nounwind {
entry:
  %leaf1 = call %registers @cpuid(i32 1)
  %leaf7 = call %registers @cpuid(i32 7)
  %extended_leaf1 = call %registers @cpuid(i32 u0x80000001)
  %basic = extractvalue %registers %leaf1, 2
  %structured = extractvalue %registers %leaf7, 1
  %extended = extractvalue %registers %extended_leaf1, 2
  ; Without OSXSAVE, xgetbv is itself an illegal instruction.
  %can_ask = call i1 @has_all(i32 %basic, i32 u0x08000000)
  br i1 %can_ask, label %ask, label %judge
ask:
  %xcr0 = call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)
  br label %judge
judge:
  %state = phi i32 [0, %entry], [%xcr0, %ask]
  %has_basic = call i1 @has_all(i32 %basic, i32 ${basic})
  %has_structured = call i1 @has_all(i32 %structured, i32 ${structured})
  %has_extended = call i1 @has_all(i32 %extended, i32 ${extended})
  %is_saved = call i1 @has_all(i32 %state, i32 ${state})
  %has_two = and i1 %has_basic, %has_structured
  %has_three = and i1 %has_two, %has_extended
  %usable = and i1 %has_three, %is_saved
  ret i1 %usable
}

define internal %registers @cpuid(i32 %leaf) nounwind {
  %result = call %registers asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 %leaf, i32 0)
  ret %registers %result
}

define internal i1 @has_all(i32 %word, i32 %wanted) nounwind {
  %present = and i32 %word, %wanted
  %all = icmp eq i32 %present, %wanted
  ret i1 %all
}
