from lorafleet_fleet.cluster.mirror import Mirror, parse_adapter, parse_pod


def body(uid, version, **metadata):
    return {"metadata": {"uid": uid, "resourceVersion": str(version)} | metadata}


def listed(view, version, *items):
    for item in items:
        view.apply_page({"metadata": {"resourceVersion": str(version)}, "items": [item]})
    view.end_list(version, {item["metadata"]["uid"] for item in items})


def mirror():
    items = {}
    return items, Mirror(items, lambda found: int(found["metadata"]["resourceVersion"]))


def test_a_list_removes_what_a_broken_watch_missed_and_a_late_event_does_not_revive_it():
    items, view = mirror()
    view.apply_event("ADDED", body("a", 1))
    listed(view, 5)
    view.apply_event("MODIFIED", body("a", 2))
    assert items == {}


def test_a_slow_list_undoes_no_newer_event():
    items, view = mirror()
    view.apply_event("MODIFIED", body("changed", 6))
    view.apply_event("DELETED", body("deleted", 7))
    view.apply_event("ADDED", body("new", 8))
    listed(view, 5, body("changed", 1), body("deleted", 2), body("old", 3))
    assert items == {"changed": 6, "new": 8, "old": 3}


def test_an_older_list_that_comes_late_neither_revives_nor_removes():
    items, view = mirror()
    listed(view, 9, body("new", 8))
    listed(view, 5, body("deleted", 2))
    assert items == {"new": 8}


def test_an_object_that_is_being_deleted_is_gone():
    items = {"a": "as it was"}
    Mirror(items, parse_adapter).apply_event("MODIFIED", body("a", 2, deletionTimestamp="now"))
    assert items == {}


def test_only_a_ready_pod_with_our_label_is_a_member():
    def pod(labels, ready, **more):
        return body("a", 1, name="a", labels=labels, creationTimestamp="", **more) | {
            "spec": {"containers": [{"ports": [{"name": "metrics", "containerPort": 9}]}]},
            "status": {"podIP": "::1", "conditions": [{"type": "Ready", "status": ready}]},
        }

    member = parse_pod(pod({"lorafleet.dev/pool": "t4"}, "True"))
    assert (member.url, member.pool) == ("http://[::1]:8000", "t4")
    assert parse_pod(pod({"lorafleet.dev/pool": "t4"}, "False")) is None
    assert parse_pod(pod({"app": "other"}, "True")) is None
    assert parse_pod(pod({"lorafleet.dev/pool": "t4"}, "True", deletionTimestamp="x")).leaving
    assert parse_pod(pod({"lorafleet.dev/router": "true"}, "True", deletionTimestamp="x")) is None


def test_after_a_restore_the_list_overrules_all_that_was_known_and_events_count_again():
    items, view = mirror()
    listed(view, 90, body("changed", 80), body("made since", 85))
    view.apply_event("DELETED", body("deleted since", 95))
    assert view.newest == 95
    view.rewind()
    assert items == {"changed": 80, "made since": 85}
    listed(view, 10, body("changed", 5), body("deleted since", 6))
    view.apply_event("ADDED", body("new", 11))
    assert items == {"changed": 5, "deleted since": 6, "new": 11}


def test_a_restore_is_followed_though_the_cluster_has_since_passed_its_old_version():
    items, view = mirror()
    listed(view, 90, body("changed", 80), body("made since", 85))
    view.apply_event("DELETED", body("deleted since", 95))
    listed(view, 200, body("changed", 5), body("deleted since", 6))
    assert items == {"changed": 5, "deleted since": 6}
