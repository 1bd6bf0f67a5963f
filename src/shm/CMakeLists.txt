kymo_folder()
