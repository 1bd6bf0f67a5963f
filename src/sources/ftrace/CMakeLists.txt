kymo_folder(USES base trace recorder PACKAGES libtraceevent libevent_core)
