kymo_folder(USES base trace image recorder PACKAGES libtraceevent libevent_core)
