job "sweep" {
  type = "sysbatch"
  periodic { cron = "@hourly" }
  group "sweep" {
    task "sweep" {
      driver = "raw_exec"
      config { command = "true" }
    }
  }
}
