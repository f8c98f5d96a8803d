# For a Nomad client whose tasks run under berth.

plugin "docker" {
  config {
    allow_runtimes = ["runc", "nvidia", "io.containerd.berth.v2"]

    # No logmon and no docker_logger. This needs berth's logs.nomad_alloc_dir, and leaves tasks
    # under other runtimes without log files.
    disable_log_collection = true
  }
}
