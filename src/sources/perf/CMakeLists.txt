kymo_folder(USES base trace image recorder sources/ftrace sources/sched PACKAGES libevent_core)
