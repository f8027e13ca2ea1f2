# colcon builds from this file, because messages need CMake. pip builds from setup.py.
cmake_minimum_required(VERSION 3.20)
project(misfit_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(builtin_interfaces REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(sensor_msgs REQUIRED)
find_package(std_msgs REQUIRED)

rosidl_generate_interfaces(${PROJECT_NAME}
  msg/Alert.msg
  msg/FusionStatus.msg
  msg/HotSpot.msg
  msg/HotSpotArray.msg
  DEPENDENCIES builtin_interfaces sensor_msgs std_msgs
)

# The generator exports numpy's include folder, which CMake refuses when that lies in this folder's .venv.
set(bindings ${PROJECT_NAME}__rosidl_generator_py)
if(TARGET ${bindings})
  get_property(includes TARGET ${bindings} PROPERTY INTERFACE_INCLUDE_DIRECTORIES)
  set_property(TARGET ${bindings} PROPERTY INTERFACE_INCLUDE_DIRECTORIES "$<BUILD_INTERFACE:${includes}>")
endif()

# ament_python_install_package would clash with the message generator over the package's name.
ament_get_python_install_dir(python_dir)
install(DIRECTORY misfit_ros DESTINATION ${python_dir} PATTERN "__pycache__" EXCLUDE PATTERN "*.pyc" EXCLUDE)
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME})
install(FILES misfit_ros/ros/fastdds.xml misfit_ros/ros/fastdds_localhost.xml DESTINATION share/${PROJECT_NAME}/config)
install(PROGRAMS scripts/fusion_node scripts/train DESTINATION lib/${PROJECT_NAME})
install(PROGRAMS scripts/misfit DESTINATION bin)

if(BUILD_TESTING)
  find_package(ament_cmake_pytest REQUIRED)
  ament_add_pytest_test(pytest test TIMEOUT 1800)
endif()

ament_export_dependencies(rosidl_default_runtime)
ament_package()
