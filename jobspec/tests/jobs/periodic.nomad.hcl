job "nightly" {
  type = "batch"
  periodic {
    crons            = ["30 2 * * MON-FRI", "@weekly"]
    time_zone        = "Europe/Berlin"
    prohibit_overlap = true
  }
  group "build" {
    network {
      port "ssh" {}
    }
    task "guest" {
      driver = "qemu"
      config {
        image_path        = "local/builder.img"
        drive_interface   = "virtio"
        emulator          = "aarch64"
        machine_type      = "virt"
        accelerator       = "kvm"
        graceful_shutdown = true
        args              = ["-no-reboot"]
        port_map { ssh = 22 }
      }
    }
  }
}
