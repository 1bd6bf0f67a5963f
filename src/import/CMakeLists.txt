kymo_folder(USES base trace image recorder sources/sched sources/perf PACKAGES libzstd)
