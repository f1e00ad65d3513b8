"""What importing the drop-in loads."""

import os
import subprocess
import sys


def test_submodules_load_lazily_and_none_imports_torch(tmp_path):
    (tmp_path / "torch.py").write_text("")
    script = """if True:
        import sys
        from moeway import mori
        assert not {"moeway.mori.jax", "moeway.mori.cpp", "moeway.shmem"} & set(sys.modules)
        mori.cpp.EpDispatchCombineConfig
        assert "moeway.mori.jax" not in sys.modules
        mori.jax.EpDispatchCombineOp, mori.shmem.shmem_malloc
        assert "torch" not in sys.modules and not hasattr(mori, "ops")
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, check=True
    )
