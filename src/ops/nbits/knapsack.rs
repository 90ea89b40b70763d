//! Spends bytes on precision where they remove the most damage. Level 0 is a step's own `bits`, 1 is 8 bits, 2 float.

/// How many other ways to spend the bytes are tried, each with one upgrade that greed had no room for.
const ALTERNATIVES: usize = 64;
/// How much more damage a choice may leave for coming close to its size.
const TOLERANCE: f64 = 1.05;

struct Upgrade {
    unit: usize,
    from: usize,
    to: usize,
    bytes: i64,
    gain: f64,
}

/// All upgrades, with those first that remove most damage for each byte.
pub struct Knapsack {
    units: usize,
    upgrades: Vec<Upgrade>,
}

pub struct Choice {
    pub levels: Vec<usize>,
    pub bytes: i64,
    damage: f64,
}

impl Knapsack {
    /// Takes each unit's bytes and damage at each level.
    pub fn new(units: &[([u64; 3], [f64; 3])]) -> Self {
        let mut ranked = Vec::new();
        for (unit, (bytes, damage)) in units.iter().enumerate() {
            // With its blocks padded, a small weight can be larger at 8 bits than in float.
            let path: &[usize] = if bytes[1] < bytes[2] {
                &[0, 1, 2]
            } else {
                &[0, 2]
            };
            let mut worth = f64::MAX;
            for (from, to) in path.iter().copied().zip(path[1..].iter().copied()) {
                let (bytes, gain) = (
                    bytes[to] as i64 - bytes[from] as i64,
                    damage[from] - damage[to],
                );
                worth = if bytes > 0 {
                    worth.min(gain / bytes as f64)
                } else {
                    worth
                };
                ranked.push((
                    worth,
                    Upgrade {
                        unit,
                        from,
                        to,
                        bytes,
                        gain,
                    },
                ));
            }
        }
        ranked.sort_by(|(one, _), (other, _)| other.total_cmp(one));
        Self {
            units: units.len(),
            upgrades: ranked.into_iter().map(|(_, upgrade)| upgrade).collect(),
        }
    }

    pub fn upgrade_count(&self) -> usize {
        self.upgrades.len()
    }

    /// The levels after the first `count` upgrades.
    pub fn first(&self, count: usize) -> Vec<usize> {
        self.spend(self.upgrades[..count].iter(), i64::MAX).levels
    }

    /// The least damage within `room` bytes, leaving at most `slack` of them unspent if that costs little.
    pub fn fill(&self, room: i64, slack: i64) -> Choice {
        let greedy = self.spend(self.upgrades.iter(), room);
        let passed_over = self
            .upgrades
            .iter()
            .filter(|upgrade| greedy.levels[upgrade.unit] == upgrade.from);
        let with = |forced: &Upgrade| {
            let own = self
                .upgrades
                .iter()
                .filter(|upgrade| upgrade.unit == forced.unit && upgrade.to <= forced.to);
            self.spend(own.chain(&self.upgrades), room)
        };
        let mut choices: Vec<Choice> = passed_over.take(ALTERNATIVES).map(with).collect();
        choices.insert(0, greedy);
        choices.sort_by(|one, other| one.damage.total_cmp(&other.damage));
        let is_close = |choice: &Choice| {
            room - choice.bytes <= slack && choice.damage <= TOLERANCE * choices[0].damage
        };
        let index = choices.iter().position(is_close).unwrap_or(0);
        choices.swap_remove(index)
    }

    fn spend<'a>(&self, upgrades: impl Iterator<Item = &'a Upgrade>, room: i64) -> Choice {
        let (mut levels, mut bytes) = (vec![0; self.units], 0);
        for upgrade in upgrades {
            if levels[upgrade.unit] == upgrade.from && bytes + upgrade.bytes <= room {
                (levels[upgrade.unit], bytes) = (upgrade.to, bytes + upgrade.bytes);
            }
        }
        let untaken = self
            .upgrades
            .iter()
            .filter(|upgrade| levels[upgrade.unit] < upgrade.to);
        Choice {
            damage: untaken.map(|upgrade| upgrade.gain).sum(),
            levels,
            bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Knapsack;

    #[test]
    fn one_large_upgrade_replaces_small_ones_that_would_leave_a_gap() {
        let unit = |bytes, damage| ([0, bytes, 1000], [damage, 0.0, 0.0]);
        let choice = Knapsack::new(&[unit(10, 2.0), unit(100, 15.0)]).fill(100, 1);
        assert_eq!((choice.levels, choice.bytes), (vec![0, 1], 100));
    }

    #[test]
    fn a_gap_stays_if_filling_it_would_do_harm() {
        let unit = |bytes, damage| ([0, bytes, 1000], [damage, 0.0, 0.0]);
        assert_eq!(
            Knapsack::new(&[unit(10, 50.0), unit(100, 15.0)])
                .fill(100, 1)
                .levels,
            [1, 0]
        );
    }
}
