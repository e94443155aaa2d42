"""Images, videos and cameras as inputs."""
