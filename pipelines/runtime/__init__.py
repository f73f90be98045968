"""This process and the cluster around it: Ray, its capacity, global state and the console."""
