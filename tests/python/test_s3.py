"""What only S3 has: keys, profiles, buckets and parts."""

import pytest
from storage_places import MIB, Place, on

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def error_xml(code, message=""):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


@pytest.mark.parametrize("size", [1, 160_000 * MIB, 160_000 * MIB + 1, 5 << 40])
def test_ten_thousand_parts_hold_any_object(size):
    part = int(Place("local", ".")("part_size", size))
    assert 5 * MIB <= part <= 5 << 30
    assert part * 10_000 >= size


@on("s3")
def test_a_missing_bucket_or_a_refusal_is_no_missing_file(place):
    forger = place.having(AWS_SECRET_ACCESS_KEY="mistyped")
    for operation in ("stat", "tree", "read", "remove"):
        assert "NoSuchBucket" in place.having("s3://no-such-bucket/x").error(operation, "y")
        message = forger.error(operation, "y")
        assert "403 SignatureDoesNotMatch" in message
        assert place.url in message
        assert "mistyped" not in message


@on("s3")
def test_a_failed_upload_is_aborted(place, proxy, s3):
    faulty = place.served_by(proxy.url)
    proxy.inject("partNumber=2", (403, error_xml("AccessDenied")))
    assert "AccessDenied" in faulty.error("write", "file", 20 * MIB)
    proxy.inject("POST .*uploadId", (200, error_xml("InvalidPart")))
    assert "InvalidPart" in faulty.error("write", "file", 20 * MIB)
    assert proxy.count("DELETE .*uploadId") == 2
    assert place.url.rpartition("/")[2].encode() not in s3.request("GET", "?uploads=")
    assert place("read", "file") == b"missing"


@on("s3")
def test_publish_loses_to_a_file_that_appears_after_its_look(place, proxy):
    place("publish", "file", "first")
    proxy.inject("GET .*/file$", (404, error_xml("NoSuchKey")))
    proxy.inject("PUT", (409, error_xml("ConditionalRequestConflict")))
    assert place.served_by(proxy.url)("publish", "file", "second") == b"false"
    assert proxy.count("PUT") == 2
    assert place("read", "file") == b"first"


@on("s3")
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_profile_files_give_keys_region_and_endpoint(place, proxy, tmp_path, start, newline):
    files = {
        "credentials": f"""[work]  # renewed daily
            AWS_ACCESS_KEY_ID={place.env["AWS_ACCESS_KEY_ID"]}
            aws_secret_access_key = {place.env["AWS_SECRET_ACCESS_KEY"]} ; rotated
            [default]
            aws_access_key_id = other
            aws_secret_access_key = other""",
        "config": f"""[profile work]
            sts =
              endpoint_url = not this
            region = eu-west-3
            endpoint_url = {proxy.url}/
            # region = us-west-1
            iam =
              region = nor this""",
    }
    (tmp_path / ".aws").mkdir()
    for name, text in files.items():
        (tmp_path / ".aws" / name).write_bytes((start + text.replace("\n", newline)).encode())
    unset = dict.fromkeys(place.env, "")
    # Were the profile's endpoint missed, this would keep the request on loopback.
    fence = {"https_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
    place.having(**unset | fence | {"HOME": str(tmp_path), "AWS_PROFILE": "work"})("write", "f", 1)
    assert "/eu-west-3/s3/" in proxy.headers[0]["authorization"]
    assert place.tree() == ["f 1"]


@on("s3")
def test_a_session_token_is_signed_and_never_shown(place, proxy):
    proxy.inject("", (400, error_xml("ExpiredToken", "token-123 has expired")))
    message = place.served_by(proxy.url).having(AWS_SESSION_TOKEN="token-123").error("read", "x")
    assert "ExpiredToken: *** has expired" in message
    assert proxy.headers[0]["x-amz-security-token"] == "token-123"
    assert ";x-amz-security-token," in proxy.headers[0]["authorization"]


@on("s3")
def test_a_bucket_in_another_region_is_followed(place, proxy):
    proxy.inject("", (301, error_xml("PermanentRedirect"), {"x-amz-bucket-region": "eu-north-1"}))
    place.served_by(proxy.url).having(AWS_REGION="us-west-2")("write", "file", 1)
    regions = [headers["authorization"].split("/")[2] for headers in proxy.headers]
    assert regions == ["us-west-2", "eu-north-1"]


@on("s3")
def test_a_virtual_host_is_reached_by_name_through_a_proxy(place, proxy, tmp_path):
    proxy.inject("", 403, times=99)  # Nothing gets past it.
    fenced = place.having(http_proxy=proxy.url, no_proxy="", NO_PROXY="")
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    fenced.having(
        "s3://bucket", AWS_ENDPOINT_URL="http://s3.invalid", AWS_CONFIG_FILE=f"{tmp_path}/config"
    ).error("read", "a b")
    assert proxy.requests == ["GET http://bucket.s3.invalid/a%20b"]


@on("s3")
def test_incomplete_settings_are_explained(place):
    for variables, complaint in [
        (NO_KEYS, "no credentials"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "Set both"),
        ({"AWS_PROFILE": "typo"}, "the profile 'typo'"),
        ({"AWS_CONFIG_FILE": "/dev/zero"}, "/dev/zero is larger than 16 MiB"),
        ({"AWS_ENDPOINT_URL_S3": "127.0.0.1:1"}, "must be http://"),
    ]:
        assert complaint in place.having(**variables).error("stat", "x")
