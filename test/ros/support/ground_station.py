"""A subscriber in a process of its own, which tests suspend to simulate a radio outage.

python ground_station.py NAMESPACE OUTPUT...
"""

import sys

import rclpy

from misfit_ros.ros.messages import OUTPUT_TOPICS

if __name__ == "__main__":
    rclpy.init()
    node = rclpy.create_node("ground", namespace=sys.argv[1], start_parameter_services=False)
    for output in sys.argv[2:]:
        node.create_subscription(OUTPUT_TOPICS[output][0], f"fusion/{output}", lambda _: None, 200)
    rclpy.spin(node)
