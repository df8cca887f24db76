# The keys are the flags of `drover agent --help`. After a change: systemctl restart drover-agent

data-dir: /var/lib/drover-agent
server: [https://127.0.0.1:7646]

# A copy of /var/lib/drover/join-token from a server.
token-file: /etc/drover/join-token

# Outside the unit's own cgroup, in which systemd could not start the agent again beside limited tasks.
cgroup-parent: /drover

# raw_exec gives jobs the agent's own rights, which are root's.
# drivers: [raw_exec, exec, docker, java, qemu]

# These are set when the node first joins. Later, use `drover node label`.
# label: {zone: a}

# log-format: json
