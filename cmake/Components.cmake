# Finds a system library, or stops with the line that installs it.
# Sets CONVOY_<LIBRARY>_LIBRARY where a library is asked for.
function(convoy_require)
  cmake_parse_arguments(arg "" "HEADER;LIBRARY;PACKAGE" "" ${ARGN})
  string(MAKE_C_IDENTIFIER "${arg_HEADER}" id)
  find_path(CONVOY_${id}_DIR ${arg_HEADER})
  set(missing "")
  if(NOT CONVOY_${id}_DIR)
    set(missing "the header ${arg_HEADER}")
  elseif(arg_LIBRARY)
    find_library(CONVOY_${arg_LIBRARY}_LIBRARY ${arg_LIBRARY})
    if(NOT CONVOY_${arg_LIBRARY}_LIBRARY)
      set(missing "the library ${arg_LIBRARY}")
    endif()
  endif()
  if(missing)
    # Not fatal, so that one run names all that is missing.
    message(SEND_ERROR "Convoy needs ${missing}. On Debian or Ubuntu:\n"
                       "  sudo apt-get install ${arg_PACKAGE}\n")
  else()
    include_directories(SYSTEM ${CONVOY_${id}_DIR})
  endif()
endfunction()

# Compiles the files of each folder as one. The headers of torch, JSON and Asio take far longer
# than Convoy's own code, in the compiler and in clang-tidy. So file-local names in one folder must
# differ.
function(convoy_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_filename_component(folder ${source} DIRECTORY)
    string(MAKE_C_IDENTIFIER "of_${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# One folder of src/ as the static library convoy_<name>. It links only what USES names.
function(convoy_component name)
  cmake_parse_arguments(arg "FILE_BY_FILE" "" "SOURCES;USES" ${ARGN})
  add_library(convoy_${name} STATIC ${arg_SOURCES})
  target_include_directories(convoy_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src
                                                   ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(convoy_${name} PUBLIC ${arg_USES})
  if(NOT arg_FILE_BY_FILE)
    convoy_compile_by_folder(convoy_${name})
  endif()
endfunction()
