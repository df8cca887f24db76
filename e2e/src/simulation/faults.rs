//! The simulated faults, each with its cure.

use super::host::Trace;
use super::{Event, FAULTS_LAST, NODES, Simulation};
use crate::guarantees::Fault;
use crate::guarantees::FaultKind::{
    self, ClockJump, DamageState, FullDisk, HangSetUp, KillAgent, KillServer, KillSupervisor, Partition, PauseAgent,
    PowerLoss, StallStream, UnreliableMessages, WipeState,
};

pub(super) const LONGEST_JUMP: u64 = 40_000;
const SERVER: &str = "server-1";
const KINDS: [FaultKind; 13] = [
    KillAgent,
    PauseAgent,
    KillSupervisor,
    KillServer,
    Partition,
    StallStream,
    ClockJump,
    FullDisk,
    DamageState,
    WipeState,
    PowerLoss,
    HangSetUp,
    UnreliableMessages,
];

impl Simulation {
    /// Each history has only some of the kinds, so that one cannot excuse what another has caused.
    pub(super) fn plan_faults(&mut self) {
        let count = self.random.usize(1..5);
        let kinds = self.random.choose_multiple(KINDS, count);
        let extra = self.random.bool().then_some(UnreliableMessages);
        for kind in (0..self.random.usize(2..9)).map(|at| kinds[at % count]).chain(extra) {
            // Most happens soon after a change of the load.
            let changes = self.queue.iter().filter(|(_, event)| matches!(event, Event::Operator(_)));
            let moments: Vec<u64> = changes.map(|((at, _), _)| at - self.now).collect();
            let spread = if self.random.bool() { 150 } else { 5000 };
            let delay = self.random.choice(moments).unwrap_or(0) + self.random.u64(..spread);
            self.after(delay.min(FAULTS_LAST), Event::Strike(kind));
        }
    }

    pub(super) fn strike(&mut self, kind: FaultKind) {
        let (node, longest) = (self.random.usize(..NODES), if self.random.bool() { 3000 } else { 40_000 });
        let lasts = self.random.u64(..longest);
        let members = match kind {
            UnreliableMessages => self.nodes.iter().map(|node| node.name.clone()).chain([SERVER.into()]).collect(),
            _ if kind == KillServer || (kind == ClockJump && self.random.bool()) => vec![SERVER.to_owned()],
            _ => vec![self.nodes[node].name.clone()],
        };
        let (is_on_server, jump) =
            (members[0] == SERVER, self.random.i64(-LONGEST_JUMP.cast_signed()..LONGEST_JUMP.cast_signed()));
        self.after(lasts, Event::Heal(self.chronicle.faults.len()));
        self.chronicle.faults.push(Fault { kind, members, from: self.now, until: self.now + lasts });
        let own = &mut self.nodes[node];
        if matches!(kind, KillAgent | DamageState | WipeState | PowerLoss) {
            (own.agent, own.down, own.paused_until) = (None, own.down + 1, 0);
        }
        match kind {
            PauseAgent => own.paused_until = own.paused_until.max(self.now + lasts),
            Partition => own.cut += 1,
            StallStream => own.stalled += 1,
            FullDisk => own.host.full += 1,
            HangSetUp => own.host.hanging += 1,
            UnreliableMessages => self.unreliable += 1,
            ClockJump => {
                *(if is_on_server { &mut self.store.clock_offset } else { &mut own.host.clock_offset }) = jump;
                self.chronicle.skew = self.chronicle.skew.max(jump.unsigned_abs());
            }
            KillServer => {
                self.store.down += 1;
                self.kill_leader();
            }
            DamageState => own.host.records.retain(|_, _| self.random.bool()),
            WipeState => {
                (own.host.records, own.host.prepared, own.host.traces, own.host.delivered) = Default::default();
            }
            KillSupervisor => self.kill_supervisors(node, 2),
            PowerLoss => self.cut_power(node),
            _ => {}
        }
    }

    /// Each once in so many times.
    fn kill_supervisors(&mut self, node: usize, once_in: u8) {
        let mut bereft = Vec::new();
        for ((uid, ..), trace) in &mut self.nodes[node].host.traces {
            if matches!(trace, Trace::Supervised { .. } | Trace::SettingUp) && self.random.u8(..once_in) == 0 {
                *trace = Trace::Abandoned;
                bereft.push(uid.clone());
            }
        }
        bereft.iter().for_each(|uid| self.wake_steward(node, uid));
    }

    /// What was not synced is lost, or not, file by file.
    fn cut_power(&mut self, node: usize) {
        self.kill_supervisors(node, 1);
        self.kill_processes(node, |_| true);
        let host = &mut self.nodes[node].host;
        host.boots += 1;
        host.delivered.clear();
        host.traces.retain(|_, trace| matches!(trace, Trace::Ended(..)) || self.random.bool());
        host.of_earlier_boots = host.traces.keys().cloned().collect();
        let surviving = std::mem::take(&mut host.records).into_iter().filter_map(|(uid, (current, lasting))| {
            let record = if self.random.bool() { current } else { lasting? };
            Some((uid, (record.clone(), Some(record))))
        });
        host.records = surviving.collect();
    }

    pub(super) fn heal(&mut self, fault: usize) {
        let Fault { kind, members, .. } = &self.chronicle.faults[fault];
        let Some(node) = self.nodes.iter().position(|node| node.name == members[0]) else {
            if *kind == ClockJump {
                self.store.clock_offset = 0;
            } else {
                self.store.down -= 1;
                self.store.restart();
                self.publish_silence();
            }
            return;
        };
        let own = &mut self.nodes[node];
        match kind {
            KillAgent | DamageState | WipeState | PowerLoss => {
                own.down -= 1;
                self.start_agent(node);
            }
            Partition => own.cut -= 1,
            StallStream => own.stalled -= 1,
            FullDisk => own.host.full -= 1,
            HangSetUp => own.host.hanging -= 1,
            UnreliableMessages => self.unreliable -= 1,
            ClockJump => own.host.clock_offset = 0,
            _ => {}
        }
    }
}
