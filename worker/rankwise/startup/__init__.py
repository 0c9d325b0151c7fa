"""What runs when a rank's interpreter starts. This folder comes first on a rank's PYTHONPATH.

Every module here can shadow one of the user's, so `sitecustomize` is the only one.
"""

AUTO_INIT = "RANKWISE_AUTO_INIT"
