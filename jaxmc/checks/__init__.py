"""What a certificate assumes of a loss, a regulariser and a kernel, as tests of one."""
