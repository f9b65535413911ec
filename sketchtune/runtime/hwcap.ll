; Whether an Arm processor has the extensions that a kernel needs, as Linux reports them in AT_HWCAP.

declare i64 @getauxval(i64)

define internal i1 @has_instructions() nounwind {
  %hwcap = call i64 @getauxval(i64 16)
  %present = and i64 %hwcap, ${hwcap}
  %all = icmp eq i64 %present, ${hwcap}
  ret i1 %all
}
