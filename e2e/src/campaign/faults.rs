//! The real faults, each with its cure.

use std::path::{Path, PathBuf};

use anyhow::Result;
use drover_local::Role;
use fastrand::Rng;
use nix::sys::signal::Signal;

use super::disk::files_in;
use super::rig::{PROXIED_NODE, Rig};
use crate::guarantees::FaultKind::{
    self, ClockJump, DamageState, FullDisk, HalfOpen, HangSetUp, KillAgent, KillEtcd, KillServer, KillSupervisor,
    LoseQuorum, LoseVolume, OneWayPartition, Partition, PauseAgent, PauseEtcd, PauseServer, PauseSupervisor, PowerLoss,
    Reboot, StallStream, UnreliableMessages, Upgrade, WipeState,
};
use crate::load::VOLUME;
use crate::processes;

pub const KINDS: [FaultKind; 20] = [
    KillAgent,
    PauseAgent,
    KillSupervisor,
    PauseSupervisor,
    KillServer,
    PauseServer,
    KillEtcd,
    PauseEtcd,
    LoseQuorum,
    Partition,
    OneWayPartition,
    HalfOpen,
    StallStream,
    ClockJump,
    FullDisk,
    DamageState,
    Reboot,
    PowerLoss,
    LoseVolume,
    Upgrade,
];
pub(super) const LONGEST_JUMP_SECONDS: i64 = 20;

pub(super) type Cure = Box<dyn FnOnce(&mut Rig) -> Result<()>>;

/// The members to do it to, of those that are `free`. `None` if it has to wait for some.
pub(super) fn choose(
    kind: FaultKind,
    rig: &mut Rig,
    free: &dyn Fn(&str) -> bool,
    random: &mut Rng,
) -> Option<Vec<String>> {
    let cluster = rig.cluster();
    let mut some = |roles: &[Role], count: usize, is_meant: &dyn Fn(&str) -> bool| {
        let mut all: Vec<String> =
            roles.iter().flat_map(|role| cluster.names_of(*role)).filter(|it| free(it) && is_meant(it)).collect();
        random.shuffle(&mut all);
        all.get(..count).map(<[String]>::to_vec)
    };
    let (any, is_linked) = (|_: &str| true, |name: &str| name != PROXIED_NODE);
    let [nodes, servers, etcd] = [[Role::Node], [Role::Server], [Role::Etcd]];
    let (ours, all) = ([Role::Node, Role::Server], [Role::Node, Role::Server, Role::Etcd]);
    let has_tasks = |name: &str| !supervisors(&cluster.dir().join(name)).is_empty();
    let is_earlier = |name: &str| cluster.member(name).is_ok_and(|it| it.launch.program.is_some());
    match kind {
        KillAgent | PauseAgent | DamageState | Reboot => some(&nodes, 1, &any),
        KillSupervisor | PauseSupervisor => some(&nodes, 1, &has_tasks),
        LoseVolume => some(&nodes, 1, &|name| volume_in(&cluster.dir().join(name)).exists()),
        KillServer | PauseServer => some(&servers, 1, &any),
        KillEtcd | PauseEtcd => some(&etcd, 1, &any),
        LoseQuorum => some(&etcd, 2, &any),
        Partition | OneWayPartition | HalfOpen => some(&all, 1, &is_linked),
        StallStream => some(&nodes, 1, &|name| name == PROXIED_NODE),
        ClockJump | FullDisk => some(&ours, 1, &any),
        // A loss on every member of the store at once is the one that only its syncs can save it from.
        PowerLoss => {
            let store =
                if cluster.names_of(Role::Etcd).is_empty() { some(&servers, 1, &any) } else { some(&etcd, 3, &any) };
            let one = some(&ours, 1, &any);
            store.filter(|_| random.u8(..5) < 2).or(one)
        }
        Upgrade => {
            some(&servers, 1, &is_earlier).or_else(|| some(&nodes, 1, &is_earlier)).or_else(|| some(&ours, 1, &any))
        }
        UnreliableMessages | HangSetUp | WipeState => None,
    }
}

fn volume_in(data_dir: &Path) -> PathBuf {
    data_dir.join("volumes/default").join(VOLUME)
}

fn supervisors(data_dir: &Path) -> Vec<u32> {
    let main_processes = processes::launched_by(data_dir).into_iter();
    main_processes.filter_map(processes::parent).filter(|pid| processes::is_supervisor(*pid)).collect()
}

pub(super) fn inflict(kind: FaultKind, members: &[String], rig: &mut Rig, random: &mut Rng) -> Result<Cure> {
    let (name, all) = (members[0].clone(), members.to_vec());
    let restart: Cure = Box::new(move |rig| all.iter().try_for_each(|name| rig.cluster().restart(name)));
    let nothing: Cure = Box::new(|_| Ok(()));
    let dir = rig.disks[&name].dir.clone();
    Ok(match kind {
        KillAgent | KillServer | KillEtcd | LoseQuorum | DamageState | Upgrade => {
            members.iter().try_for_each(|name| rig.cluster().crash(name))?;
            if kind == DamageState {
                damage(&dir, random)?;
            }
            rig.cluster().launch_of(&name)?.program.take_if(|_| kind == Upgrade);
            restart
        }
        Reboot | PowerLoss => {
            members.iter().try_for_each(|name| rig.switch_off(name))?;
            members.iter().filter(|_| kind == PowerLoss).for_each(|name| rig.disks[name].cut_power(random));
            // An earlier binary may not take a boot id.
            rig.cluster().launch_of(&name)?.program = None;
            restart
        }
        LoseVolume => {
            let (folder, aside) = (volume_in(&dir), dir.join("unmounted"));
            rig.switch_off(&name)?;
            std::fs::rename(&folder, &aside)?;
            rig.cluster().launch_of(&name)?.program = None;
            rig.cluster().restart(&name)?;
            Box::new(move |_| {
                // As a mount does, it takes the place of whatever has been made there.
                let _ = std::fs::remove_dir_all(&folder);
                std::fs::rename(&aside, &folder)?;
                Ok(std::fs::File::open(&folder).and_then(|it| nix::unistd::syncfs(it).map_err(Into::into))?)
            })
        }
        PauseAgent | PauseServer | PauseEtcd => {
            // One that has just given up for want of etcd is started again when this ends.
            let _ = rig.cluster().set_paused(&name, true);
            Box::new(move |rig| rig.cluster().set_paused(&name, false).or(Ok(())))
        }
        KillSupervisor | PauseSupervisor => {
            let Some(pid) = random.choice(supervisors(&dir)) else { return Ok(nothing) };
            processes::send(pid, if kind == KillSupervisor { Signal::SIGKILL } else { Signal::SIGSTOP });
            Box::new(move |_| {
                Some(pid)
                    .filter(|pid| processes::is_supervisor(*pid))
                    .into_iter()
                    .for_each(|pid| processes::send(pid, Signal::SIGCONT));
                Ok(())
            })
        }
        Partition | OneWayPartition => {
            let (name, others, is_one_way) = partition(kind, name, rig, random);
            rig.cluster().cut(&name, &others, is_one_way)?;
            Box::new(move |rig| rig.cluster().mend(&name, &others, is_one_way))
        }
        HalfOpen => rig.cluster().sever(&name).map(|()| nothing)?,
        StallStream => {
            rig.proxy.iter().for_each(|proxy| proxy.stall_watches(random.usize(1..3)));
            Box::new(|rig| {
                rig.proxy.iter().for_each(|proxy| proxy.stall_watches(0));
                Ok(())
            })
        }
        ClockJump => {
            rig.set_clock(&name, random.i64(5..=LONGEST_JUMP_SECONDS) * if random.bool() { 1 } else { -1 });
            Box::new(move |rig| {
                rig.set_clock(&name, 0);
                Ok(())
            })
        }
        FullDisk => {
            rig.disks[&name].set_full(true);
            Box::new(move |rig| {
                rig.disks[&name].set_full(false);
                Ok(())
            })
        }
        UnreliableMessages | HangSetUp | WipeState => anyhow::bail!("{kind:?} is only simulated"),
    })
}

/// The arguments of the cut. A server may be cut from etcd alone, and in one way a member is either unheard or deaf.
fn partition(kind: FaultKind, name: String, rig: &mut Rig, random: &mut Rng) -> (String, Vec<String>, bool) {
    let etcd = rig.cluster().names_of(Role::Etcd);
    let others = if name.starts_with("server") && random.bool() { etcd } else { Vec::new() };
    let source =
        random.choice(rig.cluster().names_of(Role::Server)).filter(|_| name.starts_with("node") && random.bool());
    match source.filter(|_| kind == OneWayPartition) {
        Some(server) => (server, vec![name], true),
        None => (name, others, kind == OneWayPartition),
    }
}

/// Garbles, cuts or removes some files of the agent's own. One copy of its identity is spared, as nothing can rebuild it.
fn damage(dir: &Path, random: &mut Rng) -> Result<()> {
    let is_state = |path: &PathBuf| {
        let is_record =
            path.extension().is_some_and(|ending| ["json", "launched", "ended"].iter().any(|it| ending == *it));
        is_record && !path.ends_with("identity.copy.json") && !path.starts_with(dir.join("damaged"))
    };
    let mut files: Vec<_> = files_in(dir).into_iter().filter(is_state).collect();
    random.shuffle(&mut files);
    for path in files.iter().take(1 + files.len() / 3) {
        let Ok(mut content) = std::fs::read(path) else { continue };
        let at = random.usize(..=content.len());
        match random.u8(..3) {
            0 => content.truncate(at),
            1 => content.iter_mut().skip(at / 2).take(3).for_each(|byte| *byte ^= 0x11),
            _ => {
                std::fs::remove_file(path)?;
                continue;
            }
        }
        std::fs::write(path, content)?;
    }
    Ok(())
}
