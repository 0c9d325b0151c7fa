"""`rankwise doctor`: checks of this machine and the cluster, and a test job that measures them."""
