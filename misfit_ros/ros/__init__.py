"""The ROS 2 fusion node and the players. Only this package and `misfit_ros.demo` import rclpy."""
