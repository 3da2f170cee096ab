import pytest
import xarray as xr


@pytest.fixture
def save(tmp_path):
    def save(content, name="data"):
        if isinstance(content, xr.Dataset):
            content.to_netcdf(tmp_path / name, format="NETCDF3_64BIT" if "history" in content.attrs else "NETCDF4")
        else:
            (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save
