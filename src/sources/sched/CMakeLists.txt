kymo_folder(USES base trace recorder sources/ftrace)
