"""Rosbag reading and writing that does not require a ROS installation."""
