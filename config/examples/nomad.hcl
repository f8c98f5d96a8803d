# For a Nomad client whose tasks run under berth. berth's settings must have logs.nomad_alloc_dir.

plugin "docker" {
  config {
    allow_runtimes = ["runc", "io.containerd.berth.v2"]

    # No logmon and no docker_logger. Tasks under other runtimes then have no log files.
    disable_log_collection = true
  }
}
