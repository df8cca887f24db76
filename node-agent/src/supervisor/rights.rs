//! Whom a task runs as, and what an isolated one may not do.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::libc;
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setgid, setgroups, setuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::child::cannot;
use super::sys;

/// They change the host or the isolation, or expose much of the kernel for little use.
const FORBIDDEN: [libc::c_long; 30] = [
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_open_by_handle_at,
    libc::SYS_ptrace,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_io_uring_setup,
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_reboot,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_syslog,
    libc::SYS_acct,
    libc::SYS_quotactl,
];
/// On x86-64 each call has a second number, with this bit set.
const X32: libc::c_long = if cfg!(target_arch = "x86_64") { 0x4000_0000 } else { 0 };

pub(super) struct Account {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
}

impl Account {
    /// Numbers need no look-up, and a lone uid is its own group. `before_look_up` is called if one is needed.
    pub fn find(user: &str, before_look_up: impl FnOnce()) -> Result<Self, String> {
        let (uid, gid) = user.split_once(':').unwrap_or((user, user));
        if let (Ok(uid), Ok(gid)) = (uid.parse(), gid.parse()) {
            return Ok(Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups: Vec::new() });
        }
        before_look_up();
        let found = User::from_name(user).map_err(cannot("look up its user"))?;
        let User { uid, gid, .. } = found.ok_or_else(|| format!("the user {user:?} does not exist on this node"))?;
        let name = CString::new(user).map_err(cannot("look up its groups"))?;
        Ok(Self { uid, gid, groups: getgrouplist(&name, gid).map_err(cannot("look up its groups"))? })
    }

    /// Adds the groups of these files, such as `kvm` or `video`, but never root's.
    pub fn admit_to(&mut self, devices: &[PathBuf]) {
        let groups = devices.iter().flat_map(|path| path.metadata()).map(|it| it.gid());
        self.groups.extend(groups.filter(|gid| *gid != 0).map(Gid::from_raw));
    }
}

/// Becomes `account`. If `confined`, it also loses every capability and the forbidden calls, for good.
pub(super) fn give_up(account: Option<&Account>, confined: bool) -> io::Result<()> {
    if confined {
        sys::drop_all_capabilities()?;
    }
    if let Some(Account { uid, gid, groups }) = account {
        if geteuid().is_root() {
            setgroups(groups)?;
        }
        setgid(*gid)?;
        setuid(*uid)?;
    }
    if confined {
        sys::clear_capabilities()?;
        // Applying a filter also sets no_new_privs.
        filters()
            .map_err(io::Error::other)?
            .iter()
            .try_for_each(|filter| seccompiler::apply_filter(filter))
            .map_err(io::Error::other)?;
    }
    Ok(())
}

fn filters() -> Result<[BpfProgram; 2], seccompiler::BackendError> {
    let filter = |calls: Vec<(libc::c_long, Vec<SeccompRule>)>, error: i32| {
        let rules: BTreeMap<_, _> =
            calls.into_iter().flat_map(|(call, rules)| [(call | X32, rules.clone()), (call, rules)]).collect();
        SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            SeccompAction::Errno(error.unsigned_abs()),
            std::env::consts::ARCH.try_into()?,
        )?
        .try_into()
    };
    let new_user = u64::from(libc::CLONE_NEWUSER.unsigned_abs());
    let makes_user_namespace =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(new_user), new_user)?;
    let mut forbidden: Vec<_> = FORBIDDEN.into_iter().map(|call| (call, Vec::new())).collect();
    forbidden.push((libc::SYS_clone, vec![SeccompRule::new(vec![makes_user_namespace])?]));
    // A filter cannot read the flags of `clone3`. Told that it does not exist, libc uses `clone`.
    Ok([filter(forbidden, libc::EPERM)?, filter(vec![(libc::SYS_clone3, Vec::new())], libc::ENOSYS)?])
}
