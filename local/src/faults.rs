//! The failures that can be rehearsed, and their cures.

use anyhow::{Result, bail};
use nix::sys::signal::Signal;

use crate::provider::docker;
use crate::record::{Cut, Role};
use crate::{Cluster, Progress, Provider, State};

impl Cut {
    pub fn names(&self, member: &str) -> bool {
        [&self.from, &self.to].into_iter().flatten().any(|end| end == member)
    }
}

impl Cluster {
    /// As a power cut: a node's tasks end too, and it comes back as after a boot.
    pub fn kill(&mut self, name: &str) -> Result<()> {
        let at = self.record.position(name)?;
        self.switch_off(&self.record.members[at])?;
        let member = &mut self.record.members[at];
        (member.is_killed, member.boots) = (true, member.boots.saturating_add(1));
        self.save()
    }

    /// As a crash of its program: a node's tasks go on.
    pub fn crash(&mut self, name: &str) -> Result<()> {
        let at = self.record.position(name)?;
        self.signal_member(&self.record.members[at], Signal::SIGKILL)?;
        self.record.members[at].is_killed = true;
        self.save()
    }

    /// Starts its program again, after a crash of it if it runs, and does not wait for it.
    pub fn restart(&mut self, name: &str) -> Result<()> {
        let at = self.record.position(name)?;
        if self.record.provider == Provider::Process {
            self.signal_member(&self.record.members[at], Signal::SIGKILL)?;
        }
        self.start_member(at)
    }

    pub fn set_paused(&mut self, name: &str, is_paused: bool) -> Result<()> {
        let at = self.record.position(name)?;
        if matches!(self.state(&self.record.members[at]), State::Killed | State::Exited) {
            bail!("{name} does not run; start it with: drover cluster restart {name}");
        }
        self.signal_member(&self.record.members[at], if is_paused { Signal::SIGSTOP } else { Signal::SIGCONT })?;
        self.record.members[at].is_paused = is_paused;
        self.save()
    }

    /// From `others`, or without any from all. With `is_one_way`, only what it sends is held back.
    pub fn cut(&mut self, name: &str, others: &[String], is_one_way: bool) -> Result<()> {
        let cuts = self.cuts_between(name, others, is_one_way)?;
        self.record.cuts.extend(cuts);
        self.rewire()
    }

    /// Takes back one `cut` with the same arguments.
    pub fn mend(&mut self, name: &str, others: &[String], is_one_way: bool) -> Result<()> {
        let cuts = self.cuts_between(name, others, is_one_way)?;
        self.record.cuts.retain(|cut| !cuts.contains(cut));
        self.rewire()
    }

    fn cuts_between(&self, name: &str, others: &[String], is_one_way: bool) -> Result<Vec<Cut>> {
        others.iter().map(String::as_str).chain([name]).try_for_each(|name| self.record.position(name).map(drop))?;
        if others.iter().any(|other| other == name) {
            bail!("{name} cannot be cut off from itself");
        }
        if is_one_way || !others.is_empty() {
            self.need_relays()?;
        }
        let ends = others.iter().cloned().map(Some).chain(others.is_empty().then_some(None));
        let both = ends.flat_map(|other| {
            let back = (!is_one_way).then(|| Cut { from: other.clone(), to: Some(name.into()) });
            back.into_iter().chain([Cut { from: Some(name.into()), to: other }])
        });
        Ok(both.collect())
    }

    /// Its present connections fall silent for good without closing. New ones work.
    pub fn sever(&mut self, name: &str) -> Result<()> {
        self.record.position(name)?;
        self.need_relays()?;
        self.record.severed.push(name.into());
        self.save()
    }

    /// Ends every cut and pause of these members, or without any of all, and starts those that do not run.
    pub fn heal(&mut self, names: &[String], progress: Progress<'_>) -> Result<()> {
        names.iter().try_for_each(|name| self.record.position(name).map(drop))?;
        let is_meant = |name: &str| names.is_empty() || names.iter().any(|it| it == name);
        self.record.cuts.retain(|cut| ![&cut.from, &cut.to].into_iter().flatten().any(|end| is_meant(end)));
        self.rewire()?;
        let (meant, mut down) = (self.record.members.iter().filter(|member| is_meant(&member.name)), Vec::new());
        for (name, state) in meant.map(|member| (member.name.clone(), self.state(member))).collect::<Vec<_>>() {
            match state {
                State::Running => {}
                State::Paused => self.set_paused(&name, false)?,
                State::Killed | State::Exited => down.push(name),
            }
        }
        self.bring_up(&down, progress)
    }

    /// Those whom it cannot reach or who cannot reach it, for people.
    pub fn cuts_of(&self, name: &str) -> String {
        let is_apart = |other: &&str| self.record.are_apart(name, other);
        let others: Vec<&str> = self.record.members.iter().map(|it| &*it.name).filter(is_apart).collect();
        if !others.is_empty() && others.len() + 1 == self.record.members.len() {
            "all".into()
        } else {
            others.join(",")
        }
    }

    pub fn names_of(&self, role: Role) -> Vec<String> {
        self.record.of_role(role).map(|member| member.name.clone()).collect()
    }

    fn need_relays(&self) -> Result<()> {
        if self.record.provider == Provider::Docker {
            bail!(
                "with the provider docker, a member can only be cut off from all others; the provider process can do this"
            );
        }
        Ok(())
    }

    fn rewire(&mut self) -> Result<()> {
        self.save()?;
        for member in self.record.members.iter().filter(|_| self.record.provider == Provider::Docker) {
            docker::set_connected(&self.record, member, !self.record.is_cut_off(&member.name))?;
        }
        Ok(())
    }
}
