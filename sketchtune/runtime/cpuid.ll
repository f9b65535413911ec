; Whether an x86 processor has the features that a kernel needs, and the system saves the registers that it uses.
;
; The placeholders are masks, which processor.py fills in.

%registers = type { i32, i32, i32, i32 }

define internal i1 @has_instructions() nounwind {
entry:
  %leaf1 = call %registers @cpuid(i32 1, i32 0)
  %leaf7 = call %registers @cpuid(i32 7, i32 0)
  %leaf7_1 = call %registers @cpuid(i32 7, i32 1)
  %extended_leaf1 = call %registers @cpuid(i32 u0x80000001, i32 0)
  %basic = extractvalue %registers %leaf1, 2
  %structured = extractvalue %registers %leaf7, 1
  %structured_ecx = extractvalue %registers %leaf7, 2
  %subleaf = extractvalue %registers %leaf7_1, 0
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
  %has_structured_ecx = call i1 @has_all(i32 %structured_ecx, i32 ${structured_ecx})
  %has_subleaf = call i1 @has_all(i32 %subleaf, i32 ${subleaf})
  %is_saved = call i1 @has_all(i32 %state, i32 ${state})
  %has_two = and i1 %has_basic, %has_structured
  %has_three = and i1 %has_two, %has_extended
  %has_four = and i1 %has_three, %has_structured_ecx
  %has_five = and i1 %has_four, %has_subleaf
  %usable = and i1 %has_five, %is_saved
  ret i1 %usable
}

define internal %registers @cpuid(i32 %leaf, i32 %subleaf) nounwind {
  %result = call %registers asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 %leaf, i32 %subleaf)
  ret %registers %result
}

define internal i1 @has_all(i32 %word, i32 %wanted) nounwind {
  %present = and i32 %word, %wanted
  %all = icmp eq i32 %present, %wanted
  ret i1 %all
}
