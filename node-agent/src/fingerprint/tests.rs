use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const ONLINE: &str = "sys/devices/system/cpu/online";
const STATUS: &str = "proc/self/status";
const V1_MOUNTS: &str = "1 0 0:1 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
    2 0 0:2 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n3 0 0:3 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n";
const V2_MOUNT: &str = "4 0 0:4 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";

/// A host of 8 CPUs and 20 GiB without cgroups, and then `files`.
fn host(files: &[(&str, &str)]) -> tempfile::TempDir {
    let usual = [
        (ONLINE, "0-7"),
        (STATUS, "Name:\tdrover\nCpus_allowed_list:\t0-7"),
        ("proc/meminfo", "MemTotal:       20971520 kB"),
        ("proc/sys/kernel/osrelease", "6.1.0"),
        ("proc/sys/kernel/random/boot_id", "boot"),
    ];
    let root = tempfile::tempdir().unwrap();
    for (path, content) in usual.iter().chain(files) {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, content)).unwrap();
    }
    root
}

fn take_from(root: &Path, overrides: Overrides) -> Found {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let found = runtime.block_on(take(&Overrides { host_root: Some(root.into()), ..overrides }, "node", root));
    runtime.shutdown_background();
    found
}

fn capacity(files: &[(&str, &str)]) -> String {
    let Capacity { cpu, memory } = take_from(host(files).path(), Overrides::default()).profile.status.capacity;
    format!("{cpu} {memory}")
}

#[test]
fn capacity_is_what_affinity_and_cgroups_allow_less_the_hosts_share() {
    let hybrid = format!("{V1_MOUNTS}{}", V2_MOUNT.replace("cgroup rw", "cgroup/unified rw"));
    let v1 = |mounts| {
        vec![
            ("proc/self/mountinfo", mounts),
            ("proc/self/cgroup", "3:pids:/\n2:memory:/a/b\n1:cpu,cpuacct:/a\n0::/"),
            ("sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "200000"),
            ("sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000"),
            ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1"),
            ("sys/fs/cgroup/memory/a/memory.limit_in_bytes", "2097152000"),
            ("sys/fs/cgroup/memory/a/b/memory.limit_in_bytes", "9223372036854771712"),
        ]
    };
    let v2 = vec![
        ("proc/self/mountinfo", V2_MOUNT),
        ("proc/self/cgroup", "0::/a/b"),
        ("sys/fs/cgroup/a/cpu.max", "50000 100000"),
        ("sys/fs/cgroup/a/b/cpu.max", "max 100000"),
        ("sys/fs/cgroup/a/b/memory.max", "1048576000"),
    ];
    for (what, files, expected) in [
        ("a plain host", vec![], "7600m 19Gi"),
        ("sparse ids beyond the count", vec![(ONLINE, "0-63"), (STATUS, "Cpus_allowed_list:\t17,40")], "1900m 19Gi"),
        ("offline CPUs", vec![(ONLINE, "0,2-3")], "2850m 19Gi"),
        ("renumbered CPUs", vec![(ONLINE, "0-1"), (STATUS, "Cpus_allowed_list:\t12,14,30")], "1900m 19Gi"),
        ("nothing readable", vec![(ONLINE, ""), (STATUS, ""), ("proc/meminfo", "")], "1 256Mi"),
        ("v1", v1(V1_MOUNTS), "1900m 1900Mi"),
        ("hybrid", v1(&hybrid), "1900m 1900Mi"),
        ("v2", v2, "475m 950Mi"),
    ] {
        assert_eq!(capacity(&files), expected, "{what}");
    }
}

#[test]
fn numa_nodes_list_only_cpus_that_the_agent_has() {
    let root = host(&[
        ("sys/devices/system/node/node0/cpulist", "4-99"),
        ("sys/devices/system/node/node7/cpulist", "100-120"),
    ]);
    let numa = take_from(root.path(), Overrides::default()).profile.status.host.numa;
    assert_eq!(serde_json::json!(numa), serde_json::json!({"0": "4-7"}));
}

#[test]
fn a_probe_that_hangs_fails_alone_and_a_given_capacity_skips_it() {
    let root = host(&[]);
    std::fs::remove_file(root.path().join(ONLINE)).unwrap();
    nix::unistd::mkfifo(&root.path().join(ONLINE), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let profile = take_from(root.path(), Overrides::default()).profile;
    assert_eq!(profile.status.capacity, Capacity { cpu: FALLBACK.cpu, memory: Memory(19 << 30) });
    assert!(profile.complaints[0].contains("give --cpu (no answer within"), "{:?}", profile.complaints);
    let profile = take_from(root.path(), Overrides { cpu: Some(Cpu(3000)), ..Overrides::default() }).profile;
    assert_eq!((profile.status.capacity.cpu, profile.complaints), (Cpu(3000), vec![]));
}

#[test]
fn cgroups_go_beneath_the_agents_own_or_the_given_parent_and_must_pass_a_trial() {
    for own in ["0::/unit", "0::/unit/drover-agent"] {
        let root = host(&[("proc/self/mountinfo", V2_MOUNT), ("proc/self/cgroup", own)]);
        let (tree, mount) = (Tree(root.path().into()), root.path().join("sys/fs/cgroup"));
        assert_eq!(tree.cgroups(None), Ok(Cgroups::V2(mount.join("unit"))));
        assert_eq!(tree.cgroups(Some(Path::new("/given"))), Ok(Cgroups::V2(mount.join("given"))));
        assert!(take_from(root.path(), Overrides::default()).profile.status.host.cgroups.starts_with("unavailable: "));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_host_has_some_capacity_and_no_more_than_it_allows(
        allowed in prop::collection::btree_set(0..300u32, 1..8),
        quota in 1000..900_000u64,
        junk in prop::collection::vec("[0-9]{0,22}[-, ]?[0-9]{0,12}|max|-1|0 0|\\PC{0,9}", 5),
    ) {
        let status = format!("Cpus_allowed_list:\t{}", allowed.iter().map(u32::to_string).collect::<Vec<_>>().join(","));
        let (own_quota, total) = (format!("{quota} 100000"), format!("MemTotal: {} kB", junk[4]));
        let root = host(&[
            (STATUS, &status), (ONLINE, &junk[0]), ("sys/devices/system/node/node0/cpulist", &junk[1]), ("proc/meminfo", &total),
            ("proc/self/mountinfo", V2_MOUNT), ("proc/self/cgroup", "0::/a"), ("sys/fs/cgroup/a/cpu.max", &own_quota),
            ("sys/fs/cgroup/cpu.max", &junk[2]), ("sys/fs/cgroup/memory.max", &junk[3]),
        ]);
        let status = take_from(root.path(), Overrides::default()).profile.status;
        prop_assert!((1..=(allowed.len() as u64 * 1000).min(quota / 100)).contains(&status.capacity.cpu.0) && status.capacity.memory.0 > 0);
        prop_assert_eq!(serde_json::from_value::<NodeStatus>(serde_json::json!(status)).unwrap(), status);
    }
}
