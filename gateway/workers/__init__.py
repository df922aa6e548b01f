"""`gateway serve --ray`: each model as replicas on Ray Serve, behind this process's API."""
