//! Spends bytes on precision where they remove the most damage.

use std::ops::Index;

/// How many other ways to spend the bytes are tried, each with one upgrade that greed had no room for.
const ALTERNATIVES: usize = 64;
/// How much more damage an allocation may leave for coming close to its size.
const TOLERANCE: f64 = 1.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightPrecision {
    /// The step's own `bits`.
    Base,
    EightBits,
    Float,
}

/// A figure for each precision.
#[derive(Clone, Copy, Default)]
pub struct ByPrecision<T> {
    pub base: T,
    pub eight_bits: T,
    pub float: T,
}

impl<T> Index<WeightPrecision> for ByPrecision<T> {
    type Output = T;

    fn index(&self, precision: WeightPrecision) -> &T {
        match precision {
            WeightPrecision::Base => &self.base,
            WeightPrecision::EightBits => &self.eight_bits,
            WeightPrecision::Float => &self.float,
        }
    }
}

/// What a group of weights costs at each precision.
pub struct GroupCosts {
    pub bytes: ByPrecision<u64>,
    pub damage: ByPrecision<f64>,
    pub may_have_eight_bits: bool,
}

/// One group's step from a precision to the next.
struct Upgrade {
    group: usize,
    from: WeightPrecision,
    to: WeightPrecision,
    bytes: i64,
    /// The damage that it removes.
    gain: f64,
    /// Its gain for each byte, but no more than that of the group's step before, which must come first.
    worth: f64,
}

pub struct Knapsack {
    group_count: usize,
    /// By falling worth.
    upgrades: Vec<Upgrade>,
}

/// A precision for each group.
pub struct ByteAllocation {
    pub precisions: Vec<WeightPrecision>,
    /// Beyond those of the base precision.
    pub bytes: i64,
    damage: f64,
}

impl Knapsack {
    pub fn new(groups: &[GroupCosts]) -> Self {
        let mut upgrades = Vec::new();
        for (group, costs) in groups.iter().enumerate() {
            upgrades.extend(upgrades_of(group, costs));
        }
        upgrades.sort_by(|one, other| other.worth.total_cmp(&one.worth));
        Self {
            group_count: groups.len(),
            upgrades,
        }
    }

    pub fn upgrade_count(&self) -> usize {
        self.upgrades.len()
    }

    /// The precisions after the `count` most worthwhile upgrades.
    pub fn after_upgrades(&self, count: usize) -> Vec<WeightPrecision> {
        self.spend(&self.upgrades[..count], i64::MAX).precisions
    }

    /// The least damage within `room` bytes, leaving at most `slack` of them unspent if that costs little.
    pub fn fill(&self, room: i64, slack: i64) -> ByteAllocation {
        let greedy = self.spend(&self.upgrades, room);
        let alternatives: Vec<ByteAllocation> = self
            .upgrades
            .iter()
            .filter(|upgrade| greedy.precisions[upgrade.group] == upgrade.from)
            .take(ALTERNATIVES)
            .map(|passed_over| self.spend_first_on(passed_over, room))
            .collect();
        let mut allocations = vec![greedy];
        allocations.extend(alternatives);
        allocations.sort_by(|one, other| one.damage.total_cmp(&other.damage));

        let tolerated_damage = TOLERANCE * allocations[0].damage;
        let close_fit = allocations.iter().position(|allocation| {
            room - allocation.bytes <= slack && allocation.damage <= tolerated_damage
        });
        allocations.swap_remove(close_fit.unwrap_or(0))
    }

    /// Takes `wanted` and the upgrades that lead to it, and then the others by their worth.
    fn spend_first_on(&self, wanted: &Upgrade, room: i64) -> ByteAllocation {
        let leading = self
            .upgrades
            .iter()
            .filter(|upgrade| upgrade.group == wanted.group && upgrade.to <= wanted.to);
        self.spend(leading.chain(&self.upgrades), room)
    }

    /// Takes each upgrade in turn that is its group's next, and that there is room for.
    fn spend<'a>(
        &self,
        upgrades: impl IntoIterator<Item = &'a Upgrade>,
        room: i64,
    ) -> ByteAllocation {
        let mut precisions = vec![WeightPrecision::Base; self.group_count];
        let mut bytes = 0;
        for upgrade in upgrades {
            if precisions[upgrade.group] == upgrade.from && bytes + upgrade.bytes <= room {
                precisions[upgrade.group] = upgrade.to;
                bytes += upgrade.bytes;
            }
        }
        let untaken = self
            .upgrades
            .iter()
            .filter(|upgrade| precisions[upgrade.group] < upgrade.to);
        ByteAllocation {
            damage: untaken.map(|upgrade| upgrade.gain).sum(),
            precisions,
            bytes,
        }
    }
}

fn upgrades_of(group: usize, costs: &GroupCosts) -> Vec<Upgrade> {
    use WeightPrecision::{Base, EightBits, Float};
    // With its blocks padded, a small weight can be larger at 8 bits than in float.
    let steps: &[_] = if costs.may_have_eight_bits && costs.bytes.eight_bits < costs.bytes.float {
        &[(Base, EightBits), (EightBits, Float)]
    } else {
        &[(Base, Float)]
    };
    let mut upgrades = Vec::new();
    let mut worth = f64::MAX;
    for &(from, to) in steps {
        let bytes = costs.bytes[to] as i64 - costs.bytes[from] as i64;
        let gain = costs.damage[from] - costs.damage[to];
        if bytes > 0 {
            worth = worth.min(gain / bytes as f64);
        }
        upgrades.push(Upgrade {
            group,
            from,
            to,
            bytes,
            gain,
            worth,
        });
    }
    upgrades
}

#[cfg(test)]
mod tests {
    use super::WeightPrecision::{Base, EightBits, Float};
    use super::{ByPrecision, GroupCosts, Knapsack};

    /// A group whose damage 8 bits remove, for `bytes` more.
    fn group(bytes: u64, damage: f64) -> GroupCosts {
        GroupCosts {
            bytes: ByPrecision {
                base: 0,
                eight_bits: bytes,
                float: 1000,
            },
            damage: ByPrecision {
                base: damage,
                ..ByPrecision::default()
            },
            may_have_eight_bits: true,
        }
    }

    #[test]
    fn one_large_upgrade_replaces_small_ones_that_would_leave_a_gap() {
        let allocation = Knapsack::new(&[group(10, 2.0), group(100, 15.0)]).fill(100, 1);
        assert_eq!(allocation.precisions, [Base, EightBits]);
        assert_eq!(allocation.bytes, 100);
    }

    #[test]
    fn a_gap_stays_if_filling_it_would_do_harm() {
        let allocation = Knapsack::new(&[group(10, 50.0), group(100, 15.0)]).fill(100, 1);
        assert_eq!(allocation.precisions, [EightBits, Base]);
    }

    #[test]
    fn a_group_that_may_not_have_eight_bits_never_stops_there() {
        let barred = GroupCosts {
            may_have_eight_bits: false,
            ..group(10, 1.0)
        };
        let knapsack = Knapsack::new(&[barred]);
        assert_eq!(knapsack.fill(500, 1).precisions, [Base]);
        assert_eq!(knapsack.fill(1000, 1).precisions, [Float]);
    }

    #[test]
    fn eight_bits_are_passed_over_where_float_is_smaller() {
        let knapsack = Knapsack::new(&[group(2000, 1.0)]);
        assert_eq!(knapsack.after_upgrades(1), [Float]);
    }
}
