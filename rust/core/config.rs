//! The static configuration of an exchange, and its packed form.
//!
//! Exported programs store the packed form, so a version's layout never changes: a new field
//! takes a new version, and [`Config::unpack`] goes on reading the old ones.

use std::fmt;
use std::ops::RangeInclusive;

use crate::core::codec::Wire;
use crate::{Error, Result, ensure};

/// The version that [`Config::pack`] writes.
pub const VERSION: i32 = 3;
/// The number of values in the packed form.
pub const PACKED_LEN: usize = 18;
/// The defaults of the fields that old versions lack. Version 1 ends before [`Planning`], and takes
/// all of them. Version 2 ends after it, and takes the last two.
const AFTER_VERSION_1: [i32; 8] = [0, 0, 1, 0, 0, 0, 0, 0];

/// The most devices in a mesh, over all its expert groups.
pub const MAX_DEVICES: usize = 4096;
/// The most experts.
pub const MAX_EXPERTS: usize = 1 << 16;
/// The most slots of one token.
pub const MAX_TOP_K: usize = 256;
/// The most ranks that can lend each other experts. A lent expert's weights travel as a token that
/// has one slot for each rank.
pub const MAX_LENDING_RANKS: usize = MAX_TOP_K;
/// The most rows in a buffer, and the most slots in an expert group: both are counted in int32.
pub const MAX_ROWS: usize = i32::MAX as usize;
/// The most bytes in one array of rows.
pub const MAX_BUFFER_BYTES: usize = 1 << 40;

/// What one row of the receive buffer stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A token and an expert.
    Expert = 0,
    /// A token and a destination rank.
    Rank = 1,
}

/// What happens to the rows past the capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    /// The call fails on every device.
    Error = 0,
    /// The last ones are left out.
    Drop = 1,
    /// Rows are taken from the fullest buckets, and within a bucket from the ranks that send it the
    /// most.
    Trim = 2,
}

/// The options that only a route reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planning {
    /// The buckets that each rank has for experts that it borrows. They come after those of its own
    /// experts. A *bucket* is one expert's run of rows in a receive buffer.
    pub num_spares: usize,
    /// If not zero, the buckets of each rank. A `placement` operand then names their experts.
    pub num_placed: usize,
    /// The caller works through the buffer in this many equal parts. Lending tries to fit each
    /// rank's rows into the first part.
    pub num_rounds: usize,
    /// Whether a `priority` operand orders the rows that are trimmed.
    pub prioritised: bool,
    /// Whether a fault in the operands, or an overflow, is only noted in the `status` result.
    pub flags_faults: bool,
    /// Whether a route also gives the results `layout`, `totals` and `status`.
    pub reports: bool,
}

impl Planning {
    /// Each expert's rows go to its own rank, as in every config of version 1.
    pub const PLAIN: Self = Self {
        num_spares: 0,
        num_placed: 0,
        num_rounds: 1,
        prioritised: false,
        flags_faults: false,
        reports: false,
    };
}

/// All that a handler needs besides the shapes of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The ranks that exchange tokens with each other.
    pub num_ranks: usize,
    /// The independent groups of such ranks in the mesh.
    pub num_groups: usize,
    /// The experts of a group. Without spares or a placement, a multiple of `num_ranks`.
    pub num_experts: usize,
    /// The rows of each rank's receive buffer, a multiple of `alignment`.
    pub capacity: usize,
    /// Each expert's rows are padded to a multiple of this.
    pub alignment: usize,
    /// What a row stands for.
    pub layout: Layout,
    /// What happens past the capacity.
    pub on_overflow: Overflow,
    /// Whether the call has a weights operand.
    pub weighted: bool,
    /// How floating-point rows are quantised while they travel.
    pub wire: Option<Wire>,
    /// How a route balances the ranks, and how it fails.
    pub planning: Planning,
    /// Whether a combine first sums a token's rows on each rank that has any. Each such sum is
    /// rounded, and travels in the wire format. They are added in the order of their first slots.
    pub rounds_twice: bool,
    /// Whether a weighted dispatch also multiplies each row's token with that row of a further
    /// operand. The gradient of a combine's weights then needs no rows to travel.
    pub with_products: bool,
}

impl Config {
    /// The version, then the fields in order.
    pub fn pack(&self) -> Result<[i32; PACKED_LEN]> {
        self.validate()?;
        Ok([
            VERSION,
            self.num_ranks as i32,
            self.num_groups as i32,
            self.num_experts as i32,
            self.capacity as i32,
            self.alignment as i32,
            self.layout as i32,
            self.on_overflow as i32,
            self.weighted.into(),
            self.wire.map_or(0, |wire| wire as i32),
            self.planning.num_spares as i32,
            self.planning.num_placed as i32,
            self.planning.num_rounds as i32,
            self.planning.prioritised.into(),
            self.planning.flags_faults.into(),
            self.planning.reports.into(),
            self.rounds_twice.into(),
            self.with_products.into(),
        ])
    }

    /// Reads what [`Self::pack`] has written in any release, and refuses anything else.
    pub fn unpack(packed: &[i32]) -> Result<Self> {
        let tail = match packed.first() {
            Some(1) => &AFTER_VERSION_1[..],
            Some(2) => &AFTER_VERSION_1[6..],
            Some(&VERSION) | None => &[],
            Some(version) => {
                let problem = format!("is {version}, but this release reads 1 to {VERSION}");
                return Err(bad("version", problem));
            }
        };
        let Ok(values) = <[i32; PACKED_LEN]>::try_from([packed, tail].concat()) else {
            let (found, wanted) = (packed.len(), PACKED_LEN - tail.len());
            return Err(bad("length", format!("is {found}, not {wanted}")));
        };
        let flag = |field, value| choice(field, value, &[false, true]);
        let overflows = [Overflow::Error, Overflow::Drop, Overflow::Trim];
        let overflows = &overflows[..if values[0] == 1 { 2 } else { 3 }];
        let wires = &Wire::BY_CODE[..if values[0] < 3 { 3 } else { 5 }];
        let config = Self {
            num_ranks: count("num_ranks", values[1])?,
            num_groups: count("num_groups", values[2])?,
            num_experts: count("num_experts", values[3])?,
            capacity: count("capacity", values[4])?,
            alignment: count("alignment", values[5])?,
            layout: choice("layout", values[6], &[Layout::Expert, Layout::Rank])?,
            on_overflow: choice("on_overflow", values[7], overflows)?,
            weighted: flag("weighted", values[8])?,
            wire: choice("wire", values[9], wires)?,
            planning: Planning {
                num_spares: count("num_spares", values[10])?,
                num_placed: count("num_placed", values[11])?,
                num_rounds: count("num_rounds", values[12])?,
                prioritised: flag("prioritised", values[13])?,
                flags_faults: flag("flags_faults", values[14])?,
                reports: flag("reports", values[15])?,
            },
            rounds_twice: flag("rounds_twice", values[16])?,
            with_products: flag("with_products", values[17])?,
        };
        config.validate()?;
        Ok(config)
    }

    /// Checks each field's range, and the rules between fields.
    pub fn validate(&self) -> Result<()> {
        let Planning {
            num_spares,
            num_placed,
            num_rounds,
            ..
        } = self.planning;
        let (max_alignment, max_buckets) = match self.layout {
            Layout::Expert => (MAX_ROWS, MAX_EXPERTS),
            Layout::Rank => (1, 0),
        };
        within("num_ranks", self.num_ranks, 1..=MAX_DEVICES)?;
        let max_groups = MAX_DEVICES / self.num_ranks;
        within("num_groups", self.num_groups, 1..=max_groups)?;
        within("num_experts", self.num_experts, 1..=MAX_EXPERTS)?;
        within("capacity", self.capacity, 0..=MAX_ROWS)?;
        within("alignment", self.alignment, 1..=max_alignment)?;
        within("num_placed", num_placed, 0..=max_buckets)?;
        let can_lend = num_placed == 0 && self.num_ranks <= MAX_LENDING_RANKS;
        within(
            "num_spares",
            num_spares,
            0..=max_buckets * usize::from(can_lend),
        )?;
        within("num_rounds", num_rounds, 1..=MAX_ROWS)?;
        within(
            "with_products",
            self.with_products.into(),
            0..=self.weighted.into(),
        )?;
        if num_spares + num_placed == 0 {
            multiple("num_experts", self.num_experts, self.num_ranks)?;
        }
        multiple("capacity", self.capacity, self.alignment * num_rounds)
    }

    /// The devices of the whole mesh.
    pub fn num_devices(&self) -> usize {
        self.num_ranks * self.num_groups
    }

    /// The number of [queues](crate::core::plan) that tokens are sorted into: one for each expert,
    /// or in the rank layout one for each rank.
    pub fn num_queues(&self) -> usize {
        match self.layout {
            Layout::Expert => self.num_experts,
            Layout::Rank => self.num_ranks,
        }
    }

    /// The queues that each rank owns, unless they are placed. The last ranks may own fewer.
    pub fn num_owned(&self) -> usize {
        self.num_queues().div_ceil(self.num_ranks)
    }

    /// The runs of rows in one rank's buffer, which the API calls its groups.
    pub fn num_local_buckets(&self) -> usize {
        match self.planning.num_placed {
            0 => self.num_owned() + self.planning.num_spares,
            num_placed => num_placed,
        }
    }

    /// The blocks of `alignment` rows that lending tries to bring every rank down to.
    pub fn lending_limit(&self) -> usize {
        self.capacity / self.alignment / self.planning.num_rounds
    }

    /// The position in the mesh of the device that passed the `place` operand.
    pub fn device_idx(&self, place: &[i32]) -> Result<usize> {
        let valid = |value: i32, bound| usize::try_from(value).is_ok_and(|value| value < bound);
        ensure!(
            matches!(*place, [rank, group]
                if valid(rank, self.num_ranks) && valid(group, self.num_groups)),
            "the place {place:?} is not a rank below {} and a group below {}",
            self.num_ranks,
            self.num_groups
        );
        Ok(place[1] as usize * self.num_ranks + place[0] as usize)
    }

    /// The rank and group of the device at a position in the mesh.
    pub fn place(&self, device_idx: usize) -> Place {
        Place {
            rank: device_idx % self.num_ranks,
            group: (self.num_groups > 1).then_some(device_idx / self.num_ranks),
        }
    }
}

/// A device, as messages name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its position on the expert axis.
    pub rank: usize,
    /// Its expert group, if the mesh has several.
    pub group: Option<usize>,
}

impl Place {
    /// A rank where there is one group.
    pub fn rank(rank: usize) -> Self {
        Self { rank, group: None }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.rank)?;
        self.group
            .map_or(Ok(()), |group| write!(f, " of expert group {group}"))
    }
}

fn bad(field: &'static str, problem: String) -> Error {
    Error::Config { field, problem }
}

/// Reads a packed field that counts something.
pub fn count(field: &'static str, value: i32) -> Result<usize> {
    usize::try_from(value).map_err(|_| bad(field, format!("is {value}, which is negative")))
}

/// Reads a packed field that picks one of `options`.
pub fn choice<T: Copy>(field: &'static str, value: i32, options: &[T]) -> Result<T> {
    let idx = count(field, value)?;
    within(field, idx, 0..=options.len() - 1)?;
    Ok(options[idx])
}

/// Checks the range of a field.
pub fn within(field: &'static str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    Err(bad(field, format!("is {value}, outside {low} to {high}")))
}

fn multiple(field: &'static str, value: usize, of: usize) -> Result<()> {
    if value.is_multiple_of(of) {
        return Ok(());
    }
    Err(bad(field, format!("is {value}, not a multiple of {of}")))
}
