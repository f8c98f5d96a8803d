job "db" {
  group "db" {
    task "db" {
      driver = "docker"

      config {
        image   = "busybox"
        runtime = "io.containerd.berth.v2"
        args    = ["sh", "-c", "echo on CPU $BERTH_CPUS; exec sleep 86400"]
      }

      # Nomad chooses the core, and berth clears it before the task starts.
      resources {
        cores = 1
      }

      # This stands for the annotation berth.exec-oom.
      meta {
        berth_exec_oom = "equal"
      }
    }
  }
}
