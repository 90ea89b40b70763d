//! A step packed up for another machine: a ticket in the shared cache names all that it reads, by digest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::action::{self, Action};
use super::commands::Files;
use super::lab::Bench;
use crate::digest::Digest;
use crate::engine::inputs::content::Content;
use crate::engine::inputs::dataset::Feed;
use crate::engine::inputs::source::{Source, Stored};
use crate::engine::{BuildRequest, Observer, Options, Shared};
use crate::onnx::{DataFiles, Piece, pieces_of};
use crate::ops::{ConfiguredOp, OpKind};
use crate::recipe::{Gate, Recipe};
use crate::runtime::SampleForm;
use crate::source::Location;
use crate::store::{Damaged, RecordKind, at_once};

/// The job did nothing wrong, and may succeed if it is tried again.
#[derive(Debug, thiserror::Error)]
#[error("the job could not exchange its files with the remote")]
pub struct Unreachable;

impl Unreachable {
    /// `EX_TEMPFAIL`
    pub const EXIT_STATUS: u8 = 75;
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    key: Digest,
    label: String,
    op: String,
    options: Value,
    root: Stored,
    input: Digest,
    calibration: Option<Data>,
    gate: Option<(Gate, Data)>,
    layout: DataFiles,
}

#[derive(Serialize, Deserialize)]
struct Data {
    files: Vec<Stored>,
    form: SampleForm,
    renames: BTreeMap<String, String>,
    labels: Option<String>,
}

/// Uploads what a step reads, and `afresh` also what the remote claims to have.
/// Returns the ticket's digest, or `None` if the remote did not take it all.
pub fn pack(bench: &Bench, op: &ConfiguredOp, key: Digest, afresh: bool) -> Result<Option<Digest>> {
    let (content, session) = (bench.content, bench.content.session);
    let ticket = serde_json::to_vec(&Ticket {
        key,
        label: bench.label.clone(),
        op: op.kind.name.to_owned(),
        options: op.options.clone(),
        root: content.source.as_stored(),
        input: bench.input,
        calibration: bench.calibration.map(Data::of),
        gate: bench
            .gate
            .map(|(gate, feed)| (gate.clone(), Data::of(feed))),
        layout: bench.layout.clone(),
    })?;
    let digest = session.store.put(&ticket)?;
    let mut pieces = vec![(content, Piece::new(digest, ticket.len() as u64))];
    for graph in [bench.input]
        .into_iter()
        .chain(bench.gate.map(|_| content.source.digest()))
    {
        let whole = Piece::new(graph, session.store.read(graph)?.len() as u64);
        pieces.extend(
            pieces_of(&mut content.model(graph)?)
                .into_iter()
                .chain([whole])
                .map(|piece| (content, piece)),
        );
    }
    let samples = bench
        .calibration
        .into_iter()
        .chain(bench.gate.map(|(_, feed)| feed))
        .flat_map(|feed| feed.sources);
    pieces.extend(samples.map(|source| (Content { session, source }, source.as_piece())));
    pieces
        .iter()
        .filter(|_| afresh)
        .flat_map(|(_, piece)| piece.id())
        .for_each(|piece| session.store.distrust(piece));
    let is_shared = content.source.while_unchanged(session, || {
        Ok(at_once(&pieces, |(content, piece)| content.share(piece)))
    })?;
    Ok(is_shared.then_some(digest))
}

/// Does the step that a ticket describes, and uploads its result.
pub fn work(ticket: Digest, options: &Options, observer: &dyn Observer) -> Result<()> {
    let (shared, order) = (
        Shared::new(options, observer)?,
        BuildRequest {
            recipe: Recipe::default(),
            out: PathBuf::new(),
        },
    );
    let session = &shared.session(&order);
    let run = || {
        let ticket: Ticket = serde_json::from_slice(&session.store.read(ticket)?)
            .context("another version of qbuild wrote the ticket")?;
        let op = OpKind::named(&ticket.op)
            .context("this qbuild lacks the op")?
            .configure(ticket.options)?;
        // Whoever can write to the remote can write a ticket.
        ensure!(op.converts_weights(), "a job only converts weights");
        let open = |stored: &Stored| Source::stored(&Location::Local(PathBuf::new()), *stored);
        let data = [
            ticket.calibration.as_ref(),
            ticket.gate.as_ref().map(|(_, data)| data),
        ];
        let sources = data.map(|data| {
            data.iter()
                .flat_map(|data| &data.files)
                .map(open)
                .collect::<Vec<_>>()
        });
        let [calibration, held_out] =
            [0, 1].map(|index| data[index].map(|data| data.feed(&sources[index])));
        let bench = Bench {
            content: Content {
                session,
                source: &open(&ticket.root),
            },
            input: ticket.input,
            label: ticket.label,
            calibration,
            gate: ticket.gate.as_ref().map(|(gate, _)| gate).zip(held_out),
            layout: ticket.layout,
            files: Files::new(),
        };
        let is_same = Action::of_step(&bench, &op)?.key()? == ticket.key;
        ensure!(
            is_same,
            "this machine has another version of qbuild or ONNX Runtime than the one that sent the job"
        );
        session.keep(
            RecordKind::Actions,
            ticket.key,
            &action::execute(&bench, &op, &|_, _| ())?,
        )?;
        ensure!(
            session
                .store
                .share(RecordKind::Actions, ticket.key, true, &|_, _| ()),
            Unreachable
        );
        Ok(())
    };
    let done = run().map_err(|error: anyhow::Error| {
        if error.is::<Damaged>() {
            error.context(Unreachable)
        } else {
            error
        }
    });
    shared.share();
    done
}

impl Data {
    fn of(feed: Feed) -> Self {
        let files = feed.sources.iter().map(Source::as_stored).collect();
        Self {
            files,
            form: feed.form,
            renames: feed.renames.clone(),
            labels: feed.labels.map(str::to_owned),
        }
    }

    fn feed<'a>(&'a self, sources: &'a [Source]) -> Feed<'a> {
        Feed {
            sources,
            form: self.form,
            renames: &self.renames,
            labels: self.labels.as_deref(),
            limit: usize::MAX,
        }
    }
}
