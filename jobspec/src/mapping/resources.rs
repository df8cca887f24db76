//! What a task reserves.

use std::num::NonZeroU32;

use drover_schemas::{Cpu, Driver, Memory, Resources};

use super::fields::Fields;
use crate::draft::{At, Draft, Unless};

const USUAL_MHZ: i64 = 100;
const USUAL_MEBIBYTES: i64 = 300;
/// For `memory_max = -1`.
const BOUNDLESS: Memory = Memory(1 << 50);

pub fn mebibytes(count: i64) -> Memory {
    u64::try_from(count).ok().and_then(|count| count.checked_mul(1 << 20)).map_or(BOUNDLESS, Memory)
}

/// `hard_limit` is Docker's older way to say `memory_max`.
pub fn read(mut fields: Fields, driver: Driver, hard_limit: Option<At<i64>>, mhz_per_core: NonZeroU32) -> Draft {
    let (place, ours) = (fields.place.clone(), Resources::default());
    fields.ignore(&["disk", "iops", "secrets"], "Drover reserves CPU, memory, ports and devices");
    let mut numa = fields.block_or_empty("numa");
    numa.ignore(&["devices"], "devices are chosen apart from cores");
    if let Some(strict) = numa.choice("affinity", &["none", "prefer", "require"]).filter(|it| it.value == "require") {
        fields
            .log
            .warn(&strict.place, "cores are kept within one NUMA node where they fit, and else spread over several");
    }
    let cores = fields.amount("cores").unless(0);
    let mhz = fields.amount("cpu").unless(0).or_default_to(USUAL_MHZ, &place);
    let cpu = mhz.map(|mhz| Cpu((mhz.unsigned_abs() * 1000).div_ceil(mhz_per_core.get().into())));
    let memory = fields.amount("memory").or_default_to(USUAL_MEBIBYTES, &place).map(mebibytes);
    let mut most =
        hard_limit.or(fields.number("memory_max")).unless(0).map(|it| it.map(mebibytes)).unless(memory.value);
    if let Some(most) = most.take_if(|_| driver == Driver::RawExec) {
        fields.log.warn(&most.place, "memory_max has no effect: raw_exec has no limits");
    }
    Draft::new(&place)
        .and("cpu", Some(cpu).unless(ours.cpu).filter(|_| cores.is_none()))
        .and("cores", cores)
        .and("memory", Some(memory).unless(ours.memory))
        .and("memoryMax", most)
        .and("devices", Vec::from_iter(fields.blocks("device").into_iter().map(device)))
}

fn device(mut fields: Fields) -> Draft {
    fields.ignore(&["affinity"], "any device of this name will do");
    fields.refuse(&["constraint"], "name the model, as in device \"nvidia/gpu/a100\", and declare it so on the agents");
    let name = fields.label().map(|name| Vec::from_iter(name.split_whitespace()).join("-"));
    Draft::new(&fields.place).and("name", name).and("count", fields.amount("count").unless(1))
}
