kymo_folder(USES base)
