kymo_folder(USES base trace)
