//! Divides the content of several files into batches, so that what derives from the same stored
//! pieces is computed together and those pieces are read once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use indexmap::IndexMap;

use super::function::{Function, Part};
use super::reader::Call;
use crate::digest::Digest;
use crate::onnx::{Expression, FilePlan, Piece, Segment, TensorProto};

/// The most that one thread loads at a time. A tensor that is larger, and is not read in the order in
/// which it is stored, streams once for each of its expressions instead.
const BATCH_BYTES: u64 = 16 << 20;

/// A place in one of the files.
#[derive(Clone, Copy)]
pub struct Destination {
    pub file: usize,
    pub offset: u64,
    /// For the part of a call, which of its results goes there.
    pub result: usize,
}

/// The numbers index the pieces and the calls of a [`WorkPlan`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Content {
    Piece(usize),
    Part { call: usize, part: usize },
}

/// Bytes that are produced once, and may go to several places.
pub struct WorkItem {
    pub content: Content,
    pub destinations: Vec<Destination>,
    /// How many bytes it reads of each piece.
    reads: BTreeMap<usize, u64>,
    /// The pieces that it reaches at least halfway across, or else all that it reads.
    main_pieces: BTreeSet<usize>,
}

/// Work for one thread.
#[derive(Default)]
pub struct Batch {
    pub items: Vec<WorkItem>,
    pieces: BTreeSet<usize>,
}

pub struct WorkPlan<'a> {
    /// The graphs' own bytes, and the padding between tensors.
    pub literals: Vec<(Destination, &'a [u8])>,
    /// By digest. The pieces of a tensor follow each other.
    pub pieces: IndexMap<&'a [u8], &'a Piece>,
    pub calls: IndexMap<Digest, Call<'a>>,
    items: IndexMap<Content, WorkItem>,
}

impl<'a> WorkPlan<'a> {
    pub fn new(files: &[&'a FilePlan]) -> Result<Self> {
        let mut work = Self {
            literals: Vec::new(),
            pieces: IndexMap::new(),
            calls: IndexMap::new(),
            items: IndexMap::new(),
        };
        for (file, plan) in files.iter().enumerate() {
            let mut destination = Destination {
                file,
                offset: 0,
                result: 0,
            };
            for segment in &plan.segments {
                match segment {
                    Segment::Bytes(bytes) => work.literals.push((destination, bytes)),
                    Segment::Piece(piece) => work.add_piece(piece, destination),
                    Segment::Derived(expression) => work.add_expression(expression, destination)?,
                }
                destination.offset += segment.length();
            }
        }
        Ok(work)
    }

    /// Takes the work out, in the order of the stored pieces.
    pub fn take_batches(&mut self) -> Vec<Batch> {
        let mut items: Vec<WorkItem> = std::mem::take(&mut self.items).into_values().collect();
        // The widest item comes first, so that those within its reach find a batch to join.
        items.sort_by_key(|item| {
            let pieces = &item.main_pieces;
            (pieces.first().copied(), std::cmp::Reverse(pieces.len()))
        });
        let mut batches: Vec<Batch> = Vec::new();
        for item in items {
            let mut batch = batches
                .pop_if(|last| self.fits(last, &item))
                .unwrap_or_default();
            batch.pieces.extend(&item.main_pieces);
            batch.items.push(item);
            batches.push(batch);
        }
        batches
    }

    /// The pieces that the batch's items would read more than once between them.
    pub fn shared_pieces(&self, batch: &Batch) -> Vec<&'a Piece> {
        let mut shared = Vec::new();
        for index in &batch.pieces {
            let read: u64 = batch
                .items
                .iter()
                .filter_map(|item| item.reads.get(index))
                .sum();
            let piece = self.pieces[*index];
            if read > piece.length {
                shared.push(piece);
            }
        }
        shared
    }

    fn fits(&self, batch: &Batch, item: &WorkItem) -> bool {
        let together = batch.pieces.union(&item.main_pieces);
        let bytes: u64 = together.map(|index| self.pieces[*index].length).sum();
        bytes <= BATCH_BYTES && !batch.pieces.is_disjoint(&item.main_pieces)
    }

    fn add_piece(&mut self, piece: &'a Piece, destination: Destination) {
        let index = self.index_of(piece);
        let content = Content::Piece(index);
        let item = self.items.entry(content).or_insert_with(|| WorkItem {
            content,
            destinations: Vec::new(),
            reads: [(index, piece.length)].into(),
            main_pieces: [index].into(),
        });
        item.destinations.push(destination);
    }

    fn add_expression(&mut self, expression: &'a Expression, start: Destination) -> Result<()> {
        let call = Call::of(expression)?;
        let call_index = self
            .calls
            .get_index_of(&call.id)
            .unwrap_or(self.calls.len());
        let result = expression.result as usize;
        let mut destination = Destination { result, ..start };
        for (part_index, part) in call.parts.iter().enumerate() {
            let content = Content::Part {
                call: call_index,
                part: part_index,
            };
            if !self.items.contains_key(&content) {
                let item = self.new_item(content, &call.operands[0], part)?;
                self.items.insert(content, item);
            }
            self.items[&content].destinations.push(destination);
            destination.offset += part.lengths[result];
        }
        self.calls.insert(call.id, call);
        Ok(())
    }

    fn new_item(
        &mut self,
        content: Content,
        source: &'a TensorProto,
        part: &Part,
    ) -> Result<WorkItem> {
        let mut item = WorkItem {
            content,
            destinations: Vec::new(),
            reads: BTreeMap::new(),
            main_pieces: BTreeSet::new(),
        };
        let footprint = Footprint::of(source, part)?;
        let mut start = 0;
        for piece in &footprint.stored.pieces {
            let index = self.index_of(piece);
            let end = start + piece.length;
            let crossed = end
                .min(footprint.span.end)
                .saturating_sub(start.max(footprint.span.start));
            if crossed > 0 {
                *item.reads.entry(index).or_default() +=
                    (crossed as f64 * footprint.density) as u64;
            }
            if 2 * crossed >= piece.length {
                item.main_pieces.insert(index);
            }
            start = end;
        }
        if item.main_pieces.is_empty() {
            item.main_pieces = item.reads.keys().copied().collect();
        }
        Ok(item)
    }

    fn index_of(&mut self, piece: &'a Piece) -> usize {
        self.pieces.insert_full(&piece.digest, piece).0
    }
}

/// What a part reads of the stored tensor at the root of its expression.
struct Footprint<'a> {
    stored: &'a TensorProto,
    /// From the first byte that it reads to the last.
    span: Range<u64>,
    /// The share of those bytes that it reads.
    density: f64,
}

impl<'a> Footprint<'a> {
    fn of(source: &'a TensorProto, part: &Part) -> Result<Self> {
        let mut elements = part.view.span(&part.region);
        let mut density = part.region.area() as f64 / elements.len() as f64;
        let mut stored = source;
        while let Some(expression) = &stored.expression {
            let call = Call::of(expression)?;
            stored = &call.operands[0];
            // Only these lie where their sources do. Any other result may depend on all of its own.
            if !matches!(call.function, Function::Float16 | Function::Scale { .. }) {
                elements = 0..stored.element_count();
                density = 1.0;
            }
        }
        let element_bytes = stored.byte_length() / stored.element_count().max(1) as u64;
        Ok(Self {
            stored,
            span: elements.start as u64 * element_bytes..elements.end as u64 * element_bytes,
            density,
        })
    }
}
