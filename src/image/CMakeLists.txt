kymo_folder(USES base PACKAGES libdw libelf liblzma libdeflate)

find_library(IBERTY_LIBRARY iberty REQUIRED)
target_link_libraries(kymo_image PUBLIC ${IBERTY_LIBRARY})
