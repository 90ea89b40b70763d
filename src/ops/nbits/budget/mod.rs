//! Picks 4 bits, 8 bits or float for each weight, from the damage that quantizing it alone does to the outputs.

mod blocks;
mod damage;
mod groups;
mod knapsack;
mod search;

pub use search::meet;
