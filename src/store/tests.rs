//! The cache on a real folder, and a remote that is one too.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::tempdir;

use super::cache::{Damaged, Store};
use super::layout::{CacheLayout, RecordKind};
use super::remote::RemoteOptions;
use crate::digest::Digest;

fn key(name: &str) -> Digest {
    Digest::of(name.as_bytes())
}

/// Stores `content` as a blob, with a result called `name` that holds it.
fn put_result(store: &Store, name: &str, content: &[u8]) -> Digest {
    let blob = store.put(content).unwrap();
    store
        .put_record(RecordKind::Actions, key(name), &json!({ "blobs": [blob] }))
        .unwrap();
    blob
}

fn result(store: &Store, name: &str) -> Option<Value> {
    store.record(RecordKind::Actions, key(name))
}

fn with_remote(cache: &Path, remote: &Path) -> Store {
    let options = RemoteOptions::new(remote.to_str().unwrap()).unwrap();
    Store::open(cache, false).with_remote(Some(options))
}

#[test]
fn a_damaged_blob_is_named_and_mended_by_storing_it_again() {
    let folder = tempdir().unwrap();
    let blob = Store::open(folder.path(), false).put(b"weights").unwrap();
    std::fs::write(CacheLayout::new(folder.path()).blob(blob), b"weighty").unwrap();

    let store = Store::open(folder.path(), false);
    let error = store.read(blob).unwrap_err();
    assert_eq!(error.downcast_ref::<Damaged>().unwrap().digest, blob);
    assert!(!store.is_sound(blob));
    store.put(b"weights").unwrap();
    assert_eq!(store.read(blob).unwrap(), b"weights");
}

#[test]
fn a_record_under_another_key_is_a_warning_and_a_miss() {
    let folder = tempdir().unwrap();
    let store = Store::open(folder.path(), false);
    put_result(&store, "one", b"weights");
    let layout = CacheLayout::new(folder.path());
    let [one, other] = ["one", "other"].map(|name| layout.record(RecordKind::Actions, key(name)));
    std::fs::copy(one, &other).unwrap();

    assert_eq!(result(&store, "other"), None);
    assert!(store.take_warnings()[0].contains("is damaged"));
    assert!(!other.exists());
    assert!(result(&store, "one").is_some());
}

#[test]
fn a_dry_run_creates_nothing() {
    let folder = tempdir().unwrap();
    let cache = folder.path().join("cache");
    let blob = put_result(&Store::open(&cache, true), "one", b"weights");
    assert_eq!(blob, Digest::of(b"weights"));
    assert!(!cache.exists());
}

#[test]
fn verifying_removes_a_result_that_lost_its_blob() {
    let folder = tempdir().unwrap();
    let store = Store::open(folder.path(), false);
    let lost = put_result(&store, "one", b"first");
    put_result(&store, "other", b"second");
    std::fs::remove_file(CacheLayout::new(folder.path()).blob(lost)).unwrap();

    let faults = store.verify().unwrap();
    assert_eq!(faults.len(), 1);
    assert!(faults[0].contains(&lost.to_string()));
    assert_eq!(result(&store, "one"), None);
    assert!(result(&store, "other").is_some());
}

#[test]
fn collecting_garbage_keeps_only_blobs_that_a_record_holds() {
    let folder = tempdir().unwrap();
    let store = Store::open(folder.path(), false);
    let held = put_result(&store, "one", b"held");
    let loose = store.put(b"loose").unwrap();
    drop(store);

    let [before, after] =
        Store::collect_garbage(folder.path(), u64::MAX, Duration::MAX, || ()).unwrap();
    assert_eq!((before.blobs, after.blobs), (2, 1));
    let store = Store::open(folder.path(), false);
    assert!(store.is_sound(held) && !store.is_sound(loose));
}

#[test]
fn a_borrowed_result_gets_its_blob_only_when_that_is_read() {
    let folder = tempdir().unwrap();
    let [first, second, remote] =
        ["first", "second", "remote"].map(|name| folder.path().join(name));
    let writer = with_remote(&first, &remote);
    let blob = put_result(&writer, "one", b"weights");
    assert!(writer.share(RecordKind::Actions, key("one"), true, &|_, _| ()));

    let reader = with_remote(&second, &remote);
    let borrowed: Option<Value> = reader.borrow(RecordKind::Actions, key("one"));
    assert_eq!(borrowed, Some(json!({ "blobs": [blob] })));
    assert_eq!(reader.usage().unwrap().blobs, 0);
    assert_eq!(reader.verify().unwrap(), Vec::<String>::new());
    assert_eq!(reader.read(blob).unwrap(), b"weights");
    assert_eq!(reader.usage().unwrap().blobs, 1);
}

#[test]
fn a_damaged_blob_on_the_remote_is_refused_and_then_replaced() {
    let folder = tempdir().unwrap();
    let [cache, remote] = ["cache", "remote"].map(|name| folder.path().join(name));
    let blob = Store::open(&remote, false).put(b"weights").unwrap();
    let remote_blob = CacheLayout::new(&remote).blob(blob);
    std::fs::write(&remote_blob, b"weighty").unwrap();

    let store = with_remote(&cache, &remote);
    assert!(store.read(blob).unwrap_err().is::<Damaged>());
    assert!(store.take_warnings()[0].contains("has a damaged"));
    put_result(&store, "one", b"weights");
    assert!(store.share(RecordKind::Actions, key("one"), true, &|_, _| ()));
    assert_eq!(std::fs::read(remote_blob).unwrap(), b"weights");
}
