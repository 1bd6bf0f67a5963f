kymo_folder(USES base PACKAGES libdeflate libzstd)
