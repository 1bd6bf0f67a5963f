kymo_folder(USES base trace recorder sources/perf)
