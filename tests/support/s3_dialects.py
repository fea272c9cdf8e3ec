"""Stores that speak S3 in their own way, each as a proxy before MinIO."""

import re

from tests.support.proxy import FaultProxy, signed_without


class WithoutCrc(FaultProxy):
    """Ceph before it had S3's newer checksums: it takes their headers, and checks nothing."""

    ignored = ("x-amz-checksum-crc32", "x-amz-checksum-algorithm", "x-amz-sdk-checksum-algorithm")

    def forward(self, method, path, body, headers):
        if method == "POST":
            body = re.sub(rb"<ChecksumCRC32>.*?</ChecksumCRC32>", b"", body)
            headers = headers | {"Content-Length": str(len(body))}
        return super().forward(
            method, path, body, signed_without(self.ignored, method, path, body, headers, self.options)
        )


class WithoutChecksums(WithoutCrc):
    ignored = (*WithoutCrc.ignored, "Content-MD5")


class ListingLimited(FaultProxy):
    """Ceph with a policy that allows listing only below a prefix: a missing key is forbidden."""

    def forward(self, method, path, body, headers):
        status, about, content = super().forward(method, path, body, headers)
        if status == 404 and b"NoSuchKey" in content:
            return 403, [], self.error(403, "AccessDenied")[1].encode()
        return status, about, content


class VirtualHostsOnly(FaultProxy):
    """CoreWeave and Alibaba OSS: the bucket must be in the host's name, which here is below localhost."""

    refusal = (400, "PathStyleRequestNotAllowed")

    def forward(self, method, path, body, headers):
        bucket, dot, host = headers["Host"].partition(".")
        if not dot:
            return self.refusal[0], [], self.error(*self.refusal)[1].encode()
        path = f"/{bucket}{path}"
        headers = signed_without([], method, path, body, headers | {"Host": host}, self.options)
        return super().forward(method, path, body, headers)
