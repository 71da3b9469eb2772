# find_package(graphkiln) gives the target graphkiln::graphkiln. The folder that holds this file may be moved.
if(NOT TARGET graphkiln::graphkiln)
  get_filename_component(_graphkiln_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(graphkiln::graphkiln SHARED IMPORTED)
  set_target_properties(graphkiln::graphkiln PROPERTIES
    IMPORTED_LOCATION "${_graphkiln_root}/lib/libgraphkiln.so.1"
    IMPORTED_SONAME libgraphkiln.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_graphkiln_root}/include")
  unset(_graphkiln_root)
endif()
