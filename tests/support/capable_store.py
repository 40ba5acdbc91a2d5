"""MinIO behind a front that really renames and appends, as Amazon's directory buckets do."""

import re
from urllib.parse import unquote

from hack.lab.front import Front


class CapableStore(Front):
    def __init__(self, minio):
        self._minio = minio
        super().__init__(minio)

    def _pass_on(self, request, client, store):
        head, bucket, s3 = request.head.decode(), request.bucket, self._minio.s3
        if source := re.search(r"(?i)\r\nx-amz-rename-source: */?(\S+)", head):
            old = unquote(source[1]).removeprefix(f"{bucket}/")
            content = self._minio.get(bucket, old)
            s3.delete_object(Bucket=bucket, Key=old)
        elif re.search(r"(?i)\r\nx-amz-write-offset-bytes:", head):
            content = (self._minio.get(bucket, request.key) or b"") + client.read_body(request.head)
        else:
            return super()._pass_on(request, client, store)
        etag = s3.put_object(Bucket=bucket, Key=request.key, Body=content)["ETag"]
        client.send(f"HTTP/1.1 200 OK\r\nETag: {etag}\r\nContent-Length: 0\r\n\r\n".encode())
        return True
