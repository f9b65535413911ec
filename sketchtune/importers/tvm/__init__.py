"""MetaSchedule's tuning logs. They are read as data: TVM is not needed, and nothing in them is executed."""
